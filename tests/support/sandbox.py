import os
import shutil

import pytest

# CI installs it, so there a missing one fails.
needed = pytest.mark.skipif(
    not shutil.which("bwrap") and not os.environ.get("CI"), reason="bubblewrap is not installed"
)
