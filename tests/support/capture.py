"""A stand-in for CUDA graphs, with their rules: a replay repeats operations and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
NEED_THE_HOST = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)


class Operations(TorchDispatchMode):
    """Notes each operation, and refuses those for which a host would wait on its device."""

    def __init__(self):
        super().__init__()
        self.done, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation.overloadpacket not in NEED_THE_HOST, operation
        assert operation is not aten.lift_fresh.default, "a tensor was made from the host's values"
        if operation._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.overwritten.append((target, target.clone()))
        result = operation(*args, **kwargs)
        self.done.append((operation, args, kwargs, result))
        return result


class Capture:
    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, work):
        self.captures += 1
        with Operations() as operations:
            result = work()
        for tensor, before in reversed(operations.overwritten):
            tensor.copy_(before)

        def replay():
            self.replays += 1
            with torch.autocast("cpu", enabled=False):
                for operation, args, kwargs, kept in operations.done:
                    made = tree_leaves(operation(*args, **kwargs))
                    for old, new in zip(tree_leaves(kept), made, strict=True):
                        if old.data_ptr() != new.data_ptr():  # not a view
                            old.copy_(new)
            return result

        return replay
