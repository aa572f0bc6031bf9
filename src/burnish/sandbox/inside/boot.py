"""The first thing to run: it takes on the limits, then calls `main` of the job's last module."""

import json
import os
import resource
import sys
from contextlib import suppress
from types import ModuleType


def boot(descriptor: int) -> None:
    with open(descriptor, "rb") as file:
        job = json.load(file)
    if user := job["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, most in job["limits"].items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(getattr(resource, name), (most, most))
    sys.path += job["path"]
    for name, source in job["modules"]:
        module = sys.modules[name] = ModuleType(name)
        exec(compile(source, name, "exec"), vars(module))
    module.main(**job["arguments"])


if __name__ == "__main__":
    boot(int(sys.argv.pop()))
