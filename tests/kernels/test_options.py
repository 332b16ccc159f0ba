from kvrelay_kernels import triton_ops
from tests.support.op_options import OptionsOfOps


class TestTriton(OptionsOfOps):
    ops = triton_ops
