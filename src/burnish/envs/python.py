"""The built-in `python` tool, which runs the model's code in the sandbox.

The model reads the docstring of `__call__` and the error messages, so editing them changes runs.
"""

import threading

from burnish.plugins.clock import cores, pause_timeout
from burnish.plugins.sandboxed import Sandboxed

_cpu_slots = threading.Semaphore(cores())
"""Limits programs to one per core. More would slow each other down until they time out."""


class Python(Sandboxed):
    """Runs each program in a fresh sandbox, and returns its output."""

    def __call__(self, code: str) -> str:
        """Run a Python program, and see what it prints. Nothing is kept from an earlier call.

        Args:
            code: The program.
        """
        with pause_timeout():
            _cpu_slots.acquire()
        try:
            result = self.jail.run(code, echo=True)
        finally:
            _cpu_slots.release()
        if result.status is None:
            raise TimeoutError(f"the program ran for over {self.seconds:g} seconds")
        if result.overflowed:
            raise RuntimeError("the program printed too much")
        printed = (result.output + result.errors).rstrip()
        if result.status:
            raise RuntimeError(f"the program ended with status {result.status}\n{printed}".rstrip())
        return printed or "It printed nothing."
