"""Imports optional dependencies, with an error that says which pip extra to install."""

import importlib
from types import ModuleType

from burnish.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`. If it is missing, raise a `UserError` that says `purpose` needs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise UserError(
            f"{purpose} needs the extra `{extra}`. Run: pip install 'burnish[{extra}]'"
        ) from None
