"""Marks that several test files share."""

import pytest

from burnish.kernels.cpu import library

needs_gcc = pytest.mark.skipif(not library.can_build(), reason="needs gcc on Linux")
