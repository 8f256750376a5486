"""A stand-in for a GPU, in ranks that import this first. It cannot show speed, only mistakes.

Its tensors claim to be on the meta device, and hold their numbers on the CPU. As on a GPU they cannot become NumPy
arrays or meet the host's tensors. Inside a replay, the first one too, it raises at a wait for the device, at a copy
from the host, and at a shape that depends on values.
"""

import contextlib
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, aten = torch.device("meta"), torch.ops.aten
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.bincount, aten.masked_select, aten.equal}
_waits_allowed = True
_record = None  # a list, while `recording`


class Operation(NamedTuple):
    """An operation of torch's, or a piece of a generated kernel."""

    name: str
    arguments: tuple  # with the address, dtype, shape and strides in place of each tensor
    allocates: bool


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()


def _wait(cause):
    assert _waits_allowed, f"{cause} waits for the device inside a replay"


def _note(name, arguments, allocates=False):
    def described(leaf):
        return (leaf.held.data_ptr(), leaf.dtype, leaf.shape, leaf.stride()) if isinstance(leaf, OnDevice) else leaf

    if _record is not None:
        _record.append(Operation(name, tuple(map(described, tree_leaves(arguments))), allocates))


@contextlib.contextmanager
def recording():
    """It gives the list of all that the device is asked to do meanwhile. Making a view asks nothing of it."""
    global _record
    _record = []
    try:
        yield _record
    finally:
        _record = None


def _dispatch(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    here = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
    target = kwargs.get("device") or (DEVICE if here else None)
    if not here and target != DEVICE:
        return function(*args, **kwargs)
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.dim()]
    masks = function in _TAKE_HOST_INDICES and any(getattr(index, "dtype", 0) == torch.bool for index in args[1])
    uncounted = function is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if function.overloadpacket in _WAITING or masks or uncounted or on_host or target != DEVICE:
        _wait(function)
    copies = function in (aten.copy_.default, aten._to_copy.default) or not here
    indexes = function in _TAKE_HOST_INDICES and isinstance(args[0], OnDevice)
    assert not on_host or copies or indexes, f"{function} mixes the host's tensors with the device's"

    if not function.is_view:
        _note(str(function), (args, kwargs), allocates=not function._schema.is_mutable)
    unwrapped = tree_map(lambda leaf: getattr(leaf, "held", leaf), (args, kwargs))
    result = function(*unwrapped[0], **unwrapped[1] | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    if function._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map(lambda leaf: OnDevice(leaf) if torch.is_tensor(leaf) and target == DEVICE else leaf, result)


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


@contextlib.contextmanager
def _waits(allowed):
    global _waits_allowed
    before, _waits_allowed = _waits_allowed, allowed
    try:
        yield
    finally:
        _waits_allowed = before


def open_device(name, tf32):
    from torch.utils._python_dispatch import _disable_current_modes

    from gpcalc.backends.gpu.replay import GpuReplay
    from gpcalc.kernels.gpu.compiler import Kernel
    from gpcalc.transport.link import Link

    launch, start = Kernel.launch, Link.start_all_to_all

    def launch_on_host(self, count, arguments, parts):
        tensors = [argument for argument in arguments if torch.is_tensor(argument)]
        assert all(isinstance(tensor, OnDevice) and tensor.is_contiguous() for tensor in tensors)
        for _ in self.pieces:
            _note(self.signature.kernel, (count, arguments))
        with _disable_current_modes():
            launch(self, count, [getattr(argument, "held", argument) for argument in arguments], parts)

    def start_through_host(*arguments):  # with NCCL it would not
        with _waits(allowed=True):
            return _waits(allowed=True)(start(*arguments))

    Kernel.launch, Link.start_all_to_all = launch_on_host, start_through_host
    GpuReplay.__call__ = _waits(allowed=False)(GpuReplay.__call__)
    on_host = torch.tensor  # which drops the numbers that are meant for the meta device
    torch.tensor = lambda *arguments, device=None, **options: on_host(*arguments, **options).to(device)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    _Mode().__enter__()
    return DEVICE


def use_in_ranks(monkeypatch, folder):
    code = "import gpcalc.rank.device, tests.backends.gpu.pretend as p; gpcalc.rank.device.open_device = p.open_device"
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{__file__.rpartition('/tests/')[0]}")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
