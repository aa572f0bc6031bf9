"""A program does not outlive the process that started it."""

import subprocess
import sys

from tests.support.workers import all_gone

PARENT = """
import sys
from burnish.child_process import ProcessGroup, with_watchdog
program = "trap 'echo stopped; exit' TERM; sleep 60 & echo $$ $!; wait"
ProcessGroup(with_watchdog(["sh", "-c", program], grace_seconds=5))
sys.stdin.read()
"""


def test_a_program_gets_sigterm_and_its_children_end_even_if_nothing_reaps_its_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.kill()  # It stays a zombie until this block ends.
        assert all_gone(pids)
        assert parent.stdout.read() == "stopped\n"
