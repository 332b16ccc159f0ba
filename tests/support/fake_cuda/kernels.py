"""What stands in for Triton's kernels: each reference op, as a single launch."""

from dataclasses import is_dataclass, replace
from functools import partial

from kvrelay_kernels import reference
from kvrelay_kernels.batch import RaggedBatch
from tests.support.fake_cuda.tensors import (
    buffer_of,
    enqueue,
    is_on_device,
    on_the_host,
    tensors_in,
)

# These ops write to the argument at this position.
WRITTEN = {
    "rope_and_store": 1,
    "scatter_pages": 0,
    "apply_masks": 0,
    "gated_delta": 2,
    "add_lora": 1,
}
TAKE_STRIDES = {"batched_linear"}  # which is cuBLAS's


class FakeTritonOps:
    lay_out, new_pool = staticmethod(reference.lay_out), staticmethod(reference.new_pool)

    def __getattr__(self, name):
        return partial(_launch, name, getattr(reference, name))


def _launch(name, op, *args, **kwargs):
    def run():
        # A kernel reads the batch from device memory each time, so it can remember nothing of it.
        fresh = [replace(each, memo={}) if isinstance(each, RaggedBatch) else each for each in args]
        return op(*fresh, **kwargs)

    given = [*args, *kwargs.values()]
    fields = [field for each in given if is_dataclass(each) for field in vars(each).values()]
    with on_the_host():
        inputs = [each for each in tensors_in(*given, *fields) if each.numel()]
        if not all(map(is_on_device, inputs)):
            raise ValueError(f"{name}: a pointer argument cannot be accessed (cpu tensor?)")
        if name not in TAKE_STRIDES and not all(each.is_contiguous() for each in inputs):
            raise ValueError(f"{name} computes its own addresses, and was given a strided tensor")
        result = run()
        written = [buffer_of(args[WRITTEN[name]])] if name in WRITTEN else []
        enqueue(name, run, result, [*map(buffer_of, inputs)], written)
    return result
