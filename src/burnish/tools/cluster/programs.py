"""Calling kubectl and Slurm's commands. No shell is involved."""

import shutil
import subprocess
from collections.abc import Sequence

from burnish.errors import BurnishError, UserError


def require(program: str) -> None:
    if not shutil.which(program):
        raise UserError(f"This needs `{program}`, which is not on the path.")


def call(command: Sequence[str], given: str = "") -> str:
    """Its standard output. `given` is its input."""
    require(command[0])
    done = subprocess.run(
        command, input=given, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode:
        said = "\n".join(done.stderr.strip().splitlines()[-5:])
        raise BurnishError(f"`{command[0]}` failed: {said}")
    return done.stdout
