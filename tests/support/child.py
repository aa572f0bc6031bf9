"""Training runs in child processes that a test may kill.

They are forked from a server that has already imported everything, because the imports take far
longer than a tiny run.
"""

import multiprocessing
import os
import sys

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "burnish.launch.local",
        "burnish.launch.distributed",
        "peft",
        "pandas",
        "tests.support.parts",
        "transformers.models.llama.modeling_llama",
        "burnish.backends.megatron.sharded_model",  # skipped if Megatron is not installed
        "tests.support.workers",
        "tests.support.ready",
    ]
)


def arguments(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def start(settings, log, prepare=None, *prepare_arguments):
    """Start `burnish train`, after `prepare` has run in the child. All output goes to `log`."""
    return start_command(["train", *arguments(settings)], log, prepare, *prepare_arguments)


def start_command(words, log, prepare=None, *prepare_arguments):
    """Like `start`, for any command of `burnish`."""
    process = CONTEXT.Process(
        target=_main, args=(words, log, prepare, prepare_arguments), daemon=True
    )
    process.start()
    return process


def run(settings, log, *preparation):
    """Train in a child, and return its exit status: minus the signal's number if it was killed."""
    process = start(settings, log, *preparation)
    process.join(120)
    assert process.exitcode is not None
    return process.exitcode


def _main(words, log, prepare, prepare_arguments):
    from burnish.tools.cli.main import main

    torch.set_num_threads(1)  # as in the parent, whose results are compared bit for bit
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if prepare:
        prepare(*prepare_arguments)
    sys.argv = ["burnish", *words]
    main()
