"""Importing what an extra installs, with an error that names the extra."""

import importlib
from types import ModuleType

from burnish.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise UserError(
            f"{purpose} needs the extra `{extra}`. Run: pip install 'burnish[{extra}]'"
        ) from None
