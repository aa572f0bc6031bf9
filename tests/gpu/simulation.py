"""A simulated GPU, which lets the CUDA branches of the code run on a CPU.

Every tensor really is on the CPU. Its storage is tagged with the device that it was asked for, and
`Tensor.device` reports that tag. As with CUDA, an operation that mixes devices raises an error, and
so does waiting for the device inside a graph capture. Only the current thread is simulated.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

from tests.support.capture import NEED_THE_HOST, Operations

aten = torch.ops.aten
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_EITHER = "either"
"""The tag of a tensor that torch made for itself, on what it took to be its inputs' device."""
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_MEMORY = 2**30


class DeviceError(RuntimeError):
    """The code did what a real GPU would refuse."""


def _tensors(*values):
    """Return the tensors among `values`, and inside their lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += _tensors(*(value.values() if isinstance(value, dict) else value))
    return found


def _tag_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # Under `vmap`, it has no storage itself.
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated_device", tensor.device.type)


def _set_tag(tensor, tag):
    with torch._C.DisableTorchFunction():
        if not tensor.is_meta:
            tensor.untyped_storage().simulated_device = tag
    return tensor


def _device_type(device):
    return "cuda" if isinstance(device, int) else torch.device(device).type


class _Transfer(torch.autograd.Function):
    """A copy to another device, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, tag):
        ctx.tag = _tag_of(tensor)
        return _set_tag(tensor.clone(), tag)

    @staticmethod
    def backward(ctx, grad):
        return _set_tag(grad.clone(), ctx.tag), None


class SimulatedGpu(TorchFunctionMode):
    """Translates the devices that Python code asks for into tags, and the tags back."""

    def __init__(self):
        super().__init__()
        self.forbids_sync = False
        self.new_tensors = "cpu"
        """The tag for a tensor that is made from nothing."""
        self.operations = self.replays = self.captures = 0
        """How many operations have run on the GPU, and graphs have been replayed and captured."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        on_gpu = bool(args) and isinstance(args[0], Tensor) and _tag_of(args[0]) == "cuda"
        if name == "__get__" and on_gpu:
            faked = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in faked:
                return faked[attribute]
        if name in ("numpy", "__array__", "pin_memory") and on_gpu:
            raise DeviceError(f"`{name}` needs a tensor on the CPU")
        if name == "histc":  # Only CUDA's takes integers.
            return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if name == "mm" and on_gpu and (dtype := kwargs.pop("out_dtype", None)):  # Only on CUDA.
            return function(*(x.to(dtype) for x in args))
        if name == "pin_memory":
            return args[0].clone()
        if name == "tolist" and on_gpu:
            self.synchronize()
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._move(name, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is None or _device_type(kwargs["device"]) == "meta":
            with self._making(_EITHER if _tensors(args, kwargs) else "cpu"):
                return function(*args, **kwargs)
        tag, kwargs["device"] = _device_type(kwargs["device"]), CPU
        if tag == "cuda" and name in ("tensor", "as_tensor") and not _tensors(args):
            self.synchronize()
        with self._making(tag):
            result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        return _set_tag(result.clone() if args and result is args[0] else result, tag)

    def synchronize(self):
        if self.forbids_sync:
            raise DeviceError("the host waits for the GPU inside a captured region")

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking = name, None, kwargs.get("non_blocking")
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor):
                device = _tag_of(args[0])
        result = tensor.to(dtype or tensor.dtype, copy=copy)
        if device in (None, _EITHER) or (tag := _device_type(device)) == _tag_of(tensor):
            return result
        if tag == "meta":
            return result.to("meta")
        if not non_blocking:
            self.synchronize()
        return _Transfer.apply(result, tag)

    @contextmanager
    def _making(self, tag):
        previous, self.new_tensors = self.new_tensors, tag
        try:
            yield
        finally:
            self.new_tensors = previous


class _DeviceChecks(TorchDispatchMode):
    """Checks the tags of each operator's inputs, and passes them on to its outputs."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, operation.overloadpacket
        if operation.is_view and packet is not aten.lift_fresh:  # It shares its input's storage.
            return operation(*args, **kwargs)
        inputs = _tensors(args, kwargs)
        tags = [_tag_of(x) for x in inputs]
        if "cuda" in tags:
            self._gpu.operations += 1
            # CUDA operators also take scalars and indices that are on the CPU.
            exempt = _tensors(args[1]) if packet in _INDEXING and tags[0] == "cuda" else []
            on_host = [x for x, tag in zip(inputs, tags, strict=True) if tag == "cpu" and x.dim()]
            if packet in NEED_THE_HOST or (on_host and not kwargs.get("non_blocking")):
                self._gpu.synchronize()
            is_mixed = any(all(x is not index for index in exempt) for x in on_host)
            if is_mixed and packet not in (aten.copy_, aten._foreach_copy_):
                raise DeviceError(f"{operation} got tensors on both the CPU and the GPU")
        result = operation(*args, **kwargs)
        is_lifted = packet is aten.lift_fresh
        tag = next((x for x in ("cuda", _EITHER, "cpu") if x in tags and not is_lifted), None)
        shared = {x.untyped_storage() for x in inputs if not is_lifted}
        for output in _tensors(result):
            if output.untyped_storage() not in shared:
                _set_tag(output, tag or self._gpu.new_tensors)
        return result


@contextmanager
def simulate_gpu(monkeypatch, capability=(9, 0)):
    """Make torch see one GPU within this context. Yields the `SimulatedGpu`."""
    gpu = SimulatedGpu()
    _patch_cuda(monkeypatch, gpu, capability)
    _patch_autocast(monkeypatch)
    _patch_triton(monkeypatch)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # It would load weights in other threads.
    # Activation checkpointing would compare devices where only one side can see the tags.
    monkeypatch.setitem(_allowed_determinism_checks_to_fns, "default", lambda x: {"shape": x.shape})
    run_backward = torch.autograd._engine_run_backward

    def backward_with_tags(*args, **kwargs):
        with gpu, gpu._making(_EITHER):  # A function mode is off inside the calls that it handles.
            return run_backward(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", backward_with_tags)
    with gpu, _DeviceChecks(gpu):
        yield gpu


def _patch_cuda(monkeypatch, gpu, capability):
    class Graph:
        def replay(self):
            gpu.replays += 1
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self.operations.replay()

    @contextmanager
    def capture(graph, *_, **__):
        gpu.forbids_sync, gpu.captures = True, gpu.captures + 1
        try:
            with Operations() as graph.operations:
                yield
        finally:
            gpu.forbids_sync = False
        graph.operations.undo()

    class DeviceContext(nullcontext):
        pass

    properties = SimpleNamespace(memory_clock_rate=2619000, memory_bus_width=5120)
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": DeviceContext,
        "get_device_name": lambda *_: "a simulated GPU",
        "get_device_properties": lambda *_: properties,
        "get_device_capability": lambda *_: capability,
        "is_bf16_supported": lambda **_: capability >= (8, 0),
        "mem_get_info": lambda *_: (_MEMORY, _MEMORY),
        "memory_reserved": lambda *_: 0,
        "memory_allocated": lambda *_: 0,
        "empty_cache": lambda: None,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda *_: None,
        "default_generators": [torch.Generator()],
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda *_: None,
        "stream": nullcontext,
        "graph_pool_handle": lambda: None,
        "CUDAGraph": Graph,
        "graph": capture,
        "get_sync_debug_mode": lambda: "error" if gpu.forbids_sync else "default",
        "set_sync_debug_mode": lambda mode: setattr(gpu, "forbids_sync", mode == "error"),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)


def _patch_autocast(monkeypatch):
    """Make autocast for CUDA switch on the CPU's, which is what applies to these tensors."""
    init = torch.autocast.__init__
    monkeypatch.setattr(
        torch.autocast, "__init__", lambda x, device_type, *a, **k: init(x, "cpu", *a, **k)
    )
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda *_: get_dtype("cpu"))


def _patch_triton(monkeypatch):
    """Check that a kernel's tensors are on the GPU, and run Triton's interpreter outside it."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def checked_launch(executor, *args, **kwargs):
        if any(_tag_of(x) == "cpu" for x in _tensors(args, kwargs)):
            raise DeviceError(f"the kernel {executor.fn.__name__} got a tensor on the CPU")
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            launch(executor, *args, **kwargs)
        Operations.record_call(lambda: launch(executor, *args, **kwargs))

    monkeypatch.setattr(GridExecutor, "__call__", checked_launch)
