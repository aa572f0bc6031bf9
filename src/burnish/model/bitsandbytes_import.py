"""Imports bitsandbytes without letting it download code.

On a CPU with AVX-512 BF16, importing bitsandbytes asks the package `kernels` to download a compiled
kernel from the Hugging Face Hub and to load it. Burnish never calls that kernel.
"""

import importlib
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any


def import_without_hub_kernel() -> None:
    """Import bitsandbytes if it is installed. Call this before anything else imports it."""
    if not find_spec("bitsandbytes"):
        return
    no_kernel = SimpleNamespace(gemm_4bit_forward=None)
    replacement: Any = SimpleNamespace(get_kernel=lambda *_, **__: no_kernel)
    original = sys.modules.get("kernels")
    sys.modules["kernels"] = replacement
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if original:
            sys.modules["kernels"] = original
