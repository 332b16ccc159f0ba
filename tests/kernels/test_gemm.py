"""The GEMM and its twin, against weights that are expanded by each format's definition."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.engine.graphs import cuda_capture
from kvrelay_kernels import reference, triton_ops
from kvrelay_kernels.matrix import CODE_BITS, PackedWeight, expand_scales, pack_codes, pack_scales
from kvrelay_kernels.reference.gemm import dequantize
from kvrelay_kernels.triton_ops import expand_weights, gemm
from kvrelay_kernels.triton_ops.codes import _as_halves
from kvrelay_kernels.triton_ops.experts import route
from tests.kernels.conftest import Target

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
VALUES = {"fp8": E4M3, "int4": torch.arange(16.0), "mxfp4": torch.cat([E2M1, -E2M1])}


def random_matrix(format, shape, target, group_size=32, has_zeros=False):
    """A matrix, and its weights as `[experts, outputs, inputs]`."""
    experts, outputs, inputs = shape
    if format == "plain":
        weights = target.randn(*shape) / inputs**0.5
        return PackedWeight.plain(weights), weights
    codes = torch.randint(len(VALUES[format]), shape)
    codes[VALUES[format][codes].isnan()] = 0
    by_group = experts, -(-inputs // group_size), outputs
    zeros = torch.randint(16, by_group, dtype=torch.uint8) if has_zeros else None
    if format == "mxfp4":
        scales = torch.randint(107, 123, by_group, dtype=torch.uint8)
        factors = 2.0 ** (scales - 127.0)
    else:
        factors = torch.rand(by_group) / (VALUES[format].nan_to_num().std() * inputs**0.5)
        scales = factors = factors.to(target.dtype if format == "int4" else torch.float32)

    def spread(groups):
        return groups.float().repeat_interleave(group_size, 1)[:, :inputs].mT

    middle = spread(zeros) if has_zeros else 8 * (format == "int4")
    weights = (VALUES[format][codes] - middle) * spread(factors)
    values = torch.stack([pack_codes(each.byte(), CODE_BITS[format]) for each in codes])
    matrix = PackedWeight(format, shape, values, group_size, scales, zeros)
    return matrix.map(lambda each: each.to(target.device)), weights.to(*target)


def random_experts(format, target, experts, hidden=64, wide=32):
    gate_up = random_matrix(format, (experts, 2 * wide, hidden), target)
    down = random_matrix(format, (experts, hidden, wide), target)
    return zip(gate_up, down, strict=True)


@pytest.mark.parametrize(
    ("format", "group_size", "has_zeros", "rows", "outputs", "inputs"),
    [
        ("int4", 128, True, 1, 128, 576),  # split inputs, and a last group of half the size
        ("int4", 32, False, 9, 136, 96),
        ("int4", 48, True, 3, 10, 100),
        ("fp8", 128, False, 5, 48, 512),
        ("fp8", 192, False, 40, 7, 160),
        ("mxfp4", 32, False, 18, 130, 96),
        ("mxfp4", 32, False, 130, 8, 32),
        ("mxfp4", 16, False, 2, 16, 48),
    ],
)
def test_quantized_matmul(target, format, group_size, has_zeros, rows, outputs, inputs):
    matrix, weights = random_matrix(format, (1, outputs, inputs), target, group_size, has_zeros)
    x = target.randn(rows, inputs)
    expected = F.linear(x.float(), weights[0].float()).to(target.dtype)
    assert torch.equal(dequantize(matrix).T.to(target.dtype), weights[0])
    for ops in (triton_ops, reference):
        target.assert_close(ops.quantized_matmul(x, matrix), expected)


@pytest.mark.parametrize(
    ("format", "group_size", "has_zeros", "outputs", "inputs"),
    [("int4", 48, True, 10, 100), ("fp8", 128, False, 7, 160), ("mxfp4", 32, False, 130, 96)],
)
def test_many_rows_multiply_the_exact_weights_in_a_bounded_scratch(
    target, format, group_size, has_zeros, outputs, inputs, monkeypatch
):
    matrix, weights = random_matrix(format, (1, outputs, inputs), target, group_size, has_zeros)
    most_bytes, slabs, mm = 128 * inputs * target.dtype.itemsize, [], torch.mm
    monkeypatch.setattr(expand_weights, "MAX_SCRATCH_BYTES", most_bytes)
    monkeypatch.setattr(torch, "mm", lambda x, w, out: (slabs.append(w.clone()), mm(x, w, out=out)))
    x, bias = target.randn(gemm.MIN_ROWS_TO_EXPAND, inputs), target.randn(outputs)
    expected = F.linear(x.float(), weights[0].float(), bias.float()).to(target.dtype)
    target.assert_close(triton_ops.linear(x, pack_scales(matrix), bias), expected)
    assert torch.equal(torch.cat(slabs, dim=1).T, weights[0])
    assert max(slab.nbytes for slab in slabs) <= most_bytes


@triton.jit
def _bfloat16_bits(words, out, FIELD: tl.constexpr, FORMAT: tl.constexpr):
    both = tl.load(words + tl.arange(0, 128)).to(tl.uint32, bitcast=True)
    halves = _as_halves(both, FIELD, FORMAT, tl.bfloat16)
    tl.store(out + tl.arange(0, 256), halves.to(tl.int16, bitcast=True))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_codes_become_the_right_bfloat16(device, format):
    """The interpreter cannot compute in bfloat16, but it can make the bits."""
    words = torch.randint(-(2**15), 2**15, (256,), dtype=torch.int16, device=device)
    out = torch.empty_like(words)
    for field in range(4):
        _bfloat16_bits[(1,)](words.view(torch.int32), out, field, format)
        floats = out.view(torch.bfloat16).cpu().double()
        values = floats - 128 if format == "int4" else floats * 2.0**126
        assert torch.equal(values.float(), VALUES[format][(words.cpu() >> 4 * field & 15).long()])


@pytest.mark.parametrize(
    ("format", "experts", "top_k", "normalize", "rows", "wide"),
    [
        ("plain", 5, 2, True, 1, 512),  # split inputs
        ("plain", 3, 3, False, 19, 40),
        ("int4", 3, 1, False, 9, 64),
        ("fp8", 2, 1, True, 20, 32),
    ],
)
def test_mix_experts(target, format, experts, top_k, normalize, rows, wide):
    matrices, (gate_up, down) = random_experts(format, target, experts, wide=wide)
    x, logits = target.randn(rows, 64), torch.randn(rows, experts, device=target.device)

    gate, up = torch.einsum("ti,eoi->teo", x.float(), gate_up.float()).chunk(2, dim=-1)
    every_expert = torch.einsum("tei,eoi->teo", F.silu(gate) * up, down.float())
    shares = logits.softmax(-1) * (logits >= logits.topk(top_k).values[:, -1:])
    shares /= shares.sum(-1, keepdim=True) if normalize else 1
    expected = (every_expert * shares[:, :, None]).sum(1).to(target.dtype)
    for ops in (triton_ops, reference):
        target.assert_close(ops.mix_experts(x, logits, *matrices, top_k, normalize), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_of_padding_change_no_other_row(target):
    matrices, _ = random_experts("plain", target, 5)
    x, logits = target.randn(8, 64), target.randn(8, 5)
    clean = triton_ops.mix_experts(x, logits, *matrices, 2, True)
    for row, junk in enumerate(["nan", "inf", "-inf"], 5):
        x[row], logits[row] = float(junk), float(junk)
    assert torch.equal(triton_ops.mix_experts(x, logits, *matrices, 2, True)[:5], clean[:5])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_with_no_slot_go_to_no_expert(target):
    matrices, _ = random_experts("plain", target, 5)
    x, logits = target.randn(5, 64), target.randn(5, 5)
    slots = torch.tensor([7, -1, 0, -1, -1], dtype=torch.int32, device=target.device)
    real = slots >= 0
    chosen = logits[real].topk(2).indices.flatten()
    assert route(logits, 2, True, slots).counts.tolist() == chosen.bincount(minlength=5).tolist()
    target.assert_close(
        triton_ops.mix_experts(x, logits, *matrices, 2, True, slots)[real],
        reference.mix_experts(x[real], logits[real], *matrices, 2, True),
    )


def packed_and_unpacked(target):
    unpacked, _ = random_experts("mxfp4", target, 8)
    packed = list(map(pack_scales, unpacked))
    for before, after in zip(unpacked, packed, strict=True):
        experts, groups, outputs = before.scales.shape
        assert after.scales.shape == (experts, groups, outputs // 2)
        assert torch.equal(torch.stack([expand_scales(after, e) for e in range(8)]), before.scales)
    return packed, unpacked


@pytest.mark.parametrize("rows", [1, 8, 48, 256])
def test_packed_scales_give_the_same_bits(target, rows):
    x, logits = target.randn(rows, 64), target.randn(rows, 8)
    packed, unpacked = packed_and_unpacked(target)
    # Many rows take long to interpret, and are left to the test of replays.
    is_quick = target.device == "cuda" or (rows <= 8 and target.dtype == torch.float16)
    for ops in (reference, triton_ops) if is_quick else (reference,):
        expected = ops.mix_experts(x, logits, *unpacked, 6, True)
        assert torch.equal(ops.mix_experts(x, logits, *packed, 6, True), expected)
        target.assert_close(expected, reference.mix_experts(x, logits, *unpacked, 6, True))


@pytest.mark.parametrize("rows", [1, 8, 48, 256])
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(
            Target("cpu", torch.float16), marks=[pytest.mark.interpreter, pytest.mark.slow]
        ),
        pytest.param(Target("cuda", torch.float16), marks=pytest.mark.gpu),
        pytest.param(Target("cuda", torch.bfloat16), marks=pytest.mark.gpu),
    ],
)
def test_packed_scales_give_the_same_bits_in_replays(target, rows):
    """On CPU, a replay is a call on the same buffers."""
    packed, unpacked = packed_and_unpacked(target)
    first, second = ((target.randn(rows, 64), target.randn(rows, 8)) for _ in range(2))
    buffers = [each.clone() for each in first]
    replay = partial(triton_ops.mix_experts, *buffers, *packed, 6, True)
    if target.device == "cuda":
        replay = cuda_capture()(replay)
    for inputs in (first, second, first):
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(values)
        assert torch.equal(replay(), triton_ops.mix_experts(*inputs, *unpacked, 6, True))


@settings(max_examples=60)
@given(
    bases=st.lists(st.integers(0, 220), min_size=1, max_size=3),
    span=st.integers(13, 17),
    of_zeros=st.none() | st.integers(0, 240),
)
def test_scales_are_packed_only_where_that_is_exact(bases, span, of_zeros):
    codes = torch.randint(1, 8, (6, 96), dtype=torch.uint8)
    offsets = torch.randint(span + 1, (3, 6))
    offsets[0, :2] = torch.tensor([0, span])
    scales = torch.stack([offsets + base for base in bases]).byte()
    if of_zeros is not None:
        codes[3, 32:64], scales[:, 1, 3] = 8 * torch.randint(2, (32,)), of_zeros  # 8 is minus zero
    values = pack_codes(codes, 4).repeat(len(bases), 1, 1, 1)
    matrix = PackedWeight("mxfp4", (len(bases), 6, 96), values, 32, scales)

    packed = pack_scales(matrix)
    assert (packed is matrix) == (span > 15)
    for expert, original in enumerate(scales):
        assert torch.equal(dequantize(packed, expert), dequantize(matrix, expert))
        changed = (expand_scales(packed, expert) != original).nonzero().tolist()
        is_outside = span <= 15 and original.max() - original.min() > 15
        assert changed == ([[1, 3]] if is_outside else [])


@pytest.mark.parametrize("ops", [triton_ops, reference])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda m: replace(m, scale_layout="direct"), "has values, scales, not .* bases"),
        (lambda m: replace(m, scale_layout="direct", bases=None), r"\[1, 2, 8\], not .*2, 4\]"),
        (lambda m: replace(m, scales=m.scales.repeat(1, 1, 2)), r"\[1, 2, 4\], not .*2, 8\]"),
        (lambda m: replace(m, scale_layout="nibbles", bases=None), "cannot be"),
        (lambda m: replace(m, bases=None), "has values, scales, bases, not"),
        (lambda m: replace(m, scales=m.scales.char()), "must be torch.uint8 .* not torch.int8"),
        (lambda m: replace(m, bases=m.bases.to("meta")), "bases .* on cpu"),
        (lambda m: replace(m, scales=m.scales.mT.contiguous().mT), "scales .* contiguous"),
        (lambda m: replace(m, format="int4"), "cannot be"),
        (lambda m: replace(m, group_size=40), "groups of 40"),
        (lambda m: replace(m, shape=(1, 8, 32)), "rows of 32"),
    ],
)
def test_the_launcher_refuses_a_layout_that_is_not_as_declared(ops, spoil, cause):
    values, scales = torch.zeros(1, 1, 8, 16).short(), torch.zeros(1, 2, 8).byte()
    matrix = pack_scales(PackedWeight("mxfp4", (1, 8, 64), values, 32, scales))
    with pytest.raises(ValueError, match=cause):
        ops.quantized_matmul(torch.zeros(2, 64), spoil(matrix))
