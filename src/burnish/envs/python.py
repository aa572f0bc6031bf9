"""A tool that runs Python in the sandbox."""

import threading

from burnish.plugins.clock import cores, off_the_clock
from burnish.plugins.sandboxed import Sandboxed

_turns = threading.Semaphore(cores())
"""More programs than cores would only run each other out of time."""


class Python(Sandboxed):
    def __call__(self, code: str) -> str:
        """Run a Python program, and see what it prints. Nothing is kept from an earlier call.

        Args:
            code: The program.
        """
        with off_the_clock():
            _turns.acquire()
        try:
            ending = self.jail.run(code, echo=True)
        finally:
            _turns.release()
        if ending.status is None:
            raise TimeoutError(f"the program ran for over {self.seconds:g} seconds")
        if ending.overflowed:
            raise RuntimeError("the program printed too much")
        printed = (ending.output + ending.errors).rstrip()
        if ending.status:
            raise RuntimeError(f"the program ended with status {ending.status}\n{printed}".rstrip())
        return printed or "It printed nothing."
