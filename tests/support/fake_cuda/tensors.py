"""Tensors that say they are on cuda:0, though their storage is the host's.

`PythonCalls` sees torch's Python API, where a device is named. `Operators` sees the ATen operators
beneath it, where tensors meet. A storage is on the device or not, with all of its views.
"""

import ctypes
import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.support.fake_cuda import streams

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
PROPERTIES = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
}
FROM_HOST_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Request(threading.local):
    device = None  # the `device` argument of the Python call that this thread is in


_request = _Request()


@contextmanager
def on_the_host():
    """Inside it torch is as it would be with no fake device."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


def buffer_of(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "fake_buffer"):
        storage.fake_buffer = streams.Buffer()
    return storage.fake_buffer


def is_on_device(tensor):
    return buffer_of(tensor).is_on_device


def _put_on_device(tensor):
    buffer_of(tensor).is_on_device = True
    return tensor


def _new_buffers(result, inputs):
    return [each for each in map(buffer_of, tensors_in(result)) if each not in inputs]


def enqueue(name, run, result, inputs, written):
    """Accounts for a kernel that has given `result`, and that `run` would run again."""
    if not (outputs := _new_buffers(result, inputs) + written):  # a view launches nothing
        return
    for buffer in outputs:
        buffer.is_on_device = True
    reads = [each for each in inputs if each.is_on_device]
    if graph := streams.thread.capture:
        graph.record(run, result, reads, outputs)
    else:
        streams.launch(name, reads, outputs)


def _copy_across(destination, source, non_blocking):
    streams.forbid_in_capture("a copy between host and device")
    with on_the_host():
        destination.copy_(source)
    streams.launch("a copy", [buffer_of(source)], [buffer_of(destination)])
    if not non_blocking:
        streams.current_stream().synchronize()
    return destination


def _move(tensor, device, dtype=None, non_blocking=False, copy=False):
    to_device = is_on_device(tensor) if device is None else torch.device(device).type == "cuda"
    if to_device == is_on_device(tensor):
        return tensor.to(dtype or tensor.dtype, copy=copy)
    with on_the_host():
        moved = torch.empty_like(tensor, dtype=dtype)
    return _copy_across(_put_on_device(moved) if to_device else moved, tensor, non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(like := args[0], Tensor):
        args = CUDA if is_on_device(like) else like.device, like.dtype, *args[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or (device and device.type == "meta"):
        return tensor.to(*args, **kwargs)
    return _move(tensor, device, dtype, non_blocking, copy)


def _read_on_host(func, tensor, *args, **kwargs):
    if not is_on_device(tensor):
        streams.access_from_host(f"{func.__name__}()", [buffer_of(tensor)], [])
    elif func is Tensor.tolist:
        tensor = _move(tensor, CPU)
    else:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return func(tensor, *args, **kwargs)


def _wrap_mapping(mapping):
    array = mapping.__cuda_array_interface__
    memory = (ctypes.c_uint8 * array["shape"][0]).from_address(array["data"][0])
    memory.mapping = mapping  # which unmaps the memory when it is collected
    return _put_on_device(torch.frombuffer(memory, dtype=torch.uint8))


def _create(func, args, kwargs):
    """Runs a call that may name a device for its result."""
    device = kwargs.get("device")
    if device is None and func is Tensor.new_tensor and is_on_device(args[0]):
        device = CUDA
    if device is None or (device := torch.device(device)).type == "meta":
        return func(*args, **kwargs)
    kwargs = kwargs | {"device": CPU}
    if func in FROM_HOST_DATA:
        if not isinstance(args[0], Tensor) and hasattr(args[0], "__cuda_array_interface__"):
            return _wrap_mapping(args[0])
        with on_the_host():
            tensor = func(*args, **kwargs)
        return _move(tensor, device)
    _request.device = device
    try:
        return func(*args, **kwargs)
    finally:
        _request.device = None


class PythonCalls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in PROPERTIES and is_on_device(args[0]):
            return PROPERTIES[func]
        if func is Tensor.to:
            return _to(*args, **kwargs)
        if func in (Tensor.cuda, Tensor.cpu):
            return _move(args[0], func.__name__, **kwargs)
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            return _read_on_host(func, *args, **kwargs)
        if func is Tensor.pin_memory:
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        return _create(func, args, kwargs)


def _written_by(func, args, kwargs):
    if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
        return []
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    return [buffer_of(each) for each in tensors_in(*map(given.get, names))]


def _waits_for_values(func, args, result):
    if func.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return isinstance(result, bool | int | float) or not NEEDS_VALUES.isdisjoint(func.tags)


def _require_one_device(func, args, tensors):
    """As in torch, an operator may take scalars and indices from the host."""
    if all(is_on_device(each) or each.dim() == 0 for each in tensors):
        return
    if func.overloadpacket not in INDEXING or not is_on_device(args[0]):
        raise RuntimeError(f"{func} expected all tensors on one device, but found cuda:0 and cpu")
    streams.forbid_in_capture("a copy between host and device")


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator would import Dynamo, which takes seconds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in(*args, *kwargs.values())
        inputs, written = [*map(buffer_of, tensors)], _written_by(func, args, kwargs)
        on_host = [each for each in inputs if not each.is_on_device]
        if func is aten.copy_.default and len(on_host) == 1 and args[1].dim():
            return _copy_across(*args[:2], non_blocking=any(args[2:]))

        if not (_request.device.type == "cuda" if _request.device else on_host != inputs):
            result = func(*args, **kwargs)
            is_view = isinstance(result, Tensor) and not written and buffer_of(result) in inputs
            if not is_view:
                streams.access_from_host(func, on_host, written)
            return result

        if on_host and not _request.device:
            _require_one_device(func, args, tensors)
        result = func(*args, **kwargs)
        enqueue(func, lambda: func(*args, **kwargs), result, inputs, written)
        if _waits_for_values(func, args, result):
            streams.launch(func, inputs, [])
            streams.current_stream().synchronize()
        return result
