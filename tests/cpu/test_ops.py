"""Each compiled op against its reference, and against itself in other batches."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from kvrelay_kernels import cpu, reference
from kvrelay_kernels.batch import BatchLayout, RaggedBatch, SamplingBatch, Span
from kvrelay_kernels.matrix import PackedWeight, pack_scales
from tests.kernels.conftest import Target
from tests.kernels.test_gemm import random_experts, random_matrix
from tests.support.kernels import (
    attention_by_definition,
    on_device,
    random_kv,
    random_step,
    random_tree,
)
from tests.support.op_options import OptionsOfOps

pytestmark = pytest.mark.usefixtures("chosen_build")
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def target(request):
    torch.set_num_threads(3)
    return Target("cpu", request.param)


def by_head(kv):
    return cpu.new_pool((1, *kv.shape), kv.dtype, kv.device)[0].copy_(kv)


def on_one_thread(op, *arguments):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return op(*arguments)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("format", "group_size", "has_zeros", "outputs", "inputs"),
    [
        ("plain", 0, False, 1, 1),
        ("plain", 0, False, 77, 531),
        ("int4", 128, True, 64, 576),
        ("int4", 48, False, 33, 300),
        ("fp8", 128, False, 48, 257),
        ("fp8", 320, False, 7, 290),
        ("mxfp4", 32, False, 70, 288),
    ],
)
def test_products_in_any_batch(target, format, group_size, has_zeros, outputs, inputs):
    matrix, weights = random_matrix(format, (1, outputs, inputs), target, group_size, has_zeros)
    panels, x, bias = (
        cpu.lay_out(matrix, target.dtype),
        target.randn(205, inputs),
        target.randn(outputs),
    )
    whole = cpu.linear(x, panels, bias)
    target.assert_close(whole, F.linear(x.float(), weights[0].float(), bias.float()).to(x.dtype))
    for rows in range(14):
        part = on_one_thread(cpu.linear, x[190 : 190 + rows], panels, bias)
        assert torch.equal(part, whole[190 : 190 + rows])
    assert torch.equal(cpu.quantized_matmul(x[:3], pack_scales(matrix)), cpu.linear(x, panels)[:3])


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_weights_are_held_in_16_bits_only_if_that_changes_none(stored):
    weights = (torch.randn(1, 45, 70) * torch.logspace(-7, 2, 70)).to(stored).float()
    panels = cpu.lay_out(PackedWeight.plain(weights), torch.float32)
    assert panels.values.dtype == stored
    assert torch.equal(panels.weights().float(), weights)
    assert torch.equal(cpu.linear(torch.eye(70), panels), weights[0].T)


def test_a_rank_may_hold_no_rows_of_a_matrix():
    empty = cpu.lay_out(PackedWeight.plain(torch.empty(1, 0, 96)), torch.float32)
    assert empty.weights().shape == (1, 0, 96)


def test_weights_that_begin_in_the_middle_of_a_word():
    weights = torch.randn(1 + 32 * 16).bfloat16()[1:].view(1, 32, 16)
    assert torch.equal(cpu.lay_out(PackedWeight.plain(weights), torch.float32).weights(), weights)


def test_embed(target):
    matrix, tokens = (
        PackedWeight.plain(target.randn(1, 70, 37)),
        torch.tensor([69, 0, 32, 31]).int(),
    )
    assert torch.equal(cpu.embed(tokens, matrix, target.dtype), matrix.values[0, tokens])
    for token in (-1, 70):
        with pytest.raises(IndexError, match="outside the vocabulary of 70"):
            cpu.embed(torch.tensor([token]), matrix, target.dtype)


@pytest.mark.parametrize(
    ("format", "experts", "top_k", "normalize"),
    [("plain", 19, 4, False), ("int4", 3, 3, True), ("fp8", 2, 1, True), ("mxfp4", 5, 2, True)],
)
def test_mix_experts(target, format, experts, top_k, normalize):
    matrices, _ = random_experts(format, target, experts, hidden=70, wide=38)
    x, logits = target.randn(110, 70), torch.randn(110, experts)
    settings = *map(pack_scales, matrices), top_k, normalize
    whole = cpu.mix_experts(x, logits, *settings)
    target.assert_close(whole, reference.mix_experts(x, logits, *settings))
    assert torch.equal(on_one_thread(cpu.mix_experts, x[7:8], logits[7:8], *settings), whole[7:8])
    logits[0] = float("nan")
    assert torch.equal(cpu.mix_experts(x, logits, *settings)[1:], whole[1:])


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 1), (3, 77), (40, 961)])
def test_row_ops(target, rows, width):
    x, residual, weight = target.randn(rows, width), target.randn(rows, width), target.randn(width)
    for given in (None, residual):
        arguments = x, given, weight, 1e-5
        target.assert_close(cpu.add_rms_norm(*arguments), reference.add_rms_norm(*arguments))
    gate_up = target.randn(rows, 2 * width)
    gate_up[:, :width] *= torch.logspace(-2, 2.5, width)
    target.assert_close(cpu.silu_and_multiply(gate_up), reference.silu_and_multiply(gate_up))


def test_silu_is_exact_to_float32s_last_bits():
    gate = torch.linspace(-60, 60, 20_001)[None]
    actual = cpu.silu_and_multiply(torch.cat([gate, torch.ones_like(gate)], dim=1))
    torch.testing.assert_close(actual, F.silu(gate.double()).float(), atol=0, rtol=4e-7)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("head_dim", [6, 80])
def test_rope_and_store(target, head_dim, has_norm):
    layout = BatchLayout.for_any_step(64, 8, 3)
    batch, _, pages = random_step([(0, 41), (9, 1), (30, 7)], 5, 3, "cpu", layout)
    qkv, cos_sin = target.randn(64, 10, head_dim), torch.randn(64, 2, head_dim // 2)
    norm = target.randn(2, head_dim) if has_norm else None
    theirs = target.randn(2, pages, 5, 2, head_dim)
    ours = by_head(theirs) if has_norm else theirs.clone()
    actual = cpu.rope_and_store(qkv, ours, batch, cos_sin, norm, 1e-6)
    target.assert_close(actual, reference.rope_and_store(qkv, theirs, batch, cos_sin, norm, 1e-6))
    target.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
def test_values_are_rounded_and_read_back_as_torch_does(dtype):
    """Every 16-bit value is given, with its neighbours and the ties between them."""
    halves = torch.arange(-(2**15), 2**15).short()
    exact = torch.cat([halves.view(each).float() for each in (torch.bfloat16, torch.float16)])
    values = torch.cat([exact.view(torch.int32) + nudge for nudge in (0, 1, 2**12, 2**15)])
    values = values.view(torch.float32).nan_to_num(0.0).view(-1, 1, 128)
    count, limit = len(values), torch.finfo(dtype).max
    batch = on_device([Span([0], 0, [page]) for page in range(count)], 1, 1, "cpu")
    kv, qkv = torch.empty(2, count, 1, 1, 128, dtype=dtype), F.pad(values, (0, 0, 2, 0))
    queries = cpu.rope_and_store(qkv, kv, batch, torch.zeros(1, 2, 64), None, 0)
    expected = (values.clamp(-limit, limit) if dtype == FP8 else values).to(dtype).float()
    assert torch.equal(kv[1, :, 0].float(), expected)
    assert torch.equal(cpu.paged_attention(queries, kv, batch, None), expected)


@pytest.mark.parametrize(
    ("group", "kv_heads", "head_dim", "page_size", "window", "is_fp8"),
    [
        (3, 2, 64, 16, None, False),
        (1, 3, 22, 1, None, True),
        (7, 1, 10, 5, 70, False),
        (50, 1, 2, 64, 1, False),
    ],
)
def test_attention(target, group, kv_heads, head_dim, page_size, window, is_fp8):
    lengths = [(0, 1), (0, 67), (63, 2), (505, 11), (1100, 1)]
    batch, spans, _ = random_step(lengths, page_size, group, "cpu")
    kv = random_kv(target, spans, page_size, kv_heads, head_dim).to(FP8 if is_fp8 else target.dtype)
    queries = target.randn(len(batch.tokens), group * kv_heads, head_dim)
    expected = attention_by_definition(queries, kv.float(), spans, window)
    target.assert_close(cpu.paged_attention(queries, kv, batch, window), expected)

    parts = (getattr(batch, name) for name in ("tokens", "positions", "slots"))
    by_hand = RaggedBatch(*parts, batch.short_tiles, batch.long_tiles, batch.pages)
    target.assert_close(cpu.paged_attention(queries, by_head(kv), by_hand, window), expected)


@pytest.mark.parametrize("window", [None, 530])
def test_attention_has_the_same_bits_however_a_sequence_is_chunked(target, window):
    rng, length = random.Random(0), 1100
    batch, (span,), _ = random_step([(0, length)], 16, 3, "cpu")
    kv, queries = random_kv(target, [span], 16, 1, 8), target.randn(length, 3, 8)
    whole = on_one_thread(cpu.paged_attention, queries, kv, batch, window)
    for _ in range(20):
        starts = [rng.randrange(length) for _ in range(rng.choice([1, 2, 9]))]
        cuts = [slice(at, min(at + rng.choice([1, 1, 3, 40]), length)) for at in starts]
        spans = [Span([0] * (cut.stop - cut.start), cut.start, span.pages) for cut in cuts]
        chunks, batch = torch.cat([queries[cut] for cut in cuts]), on_device(spans, 16, 3, "cpu")
        actual = cpu.paged_attention(chunks, kv, batch, window)
        assert torch.equal(actual, torch.cat([whole[cut] for cut in cuts]))


@pytest.mark.parametrize("page_size", [16, 7])
def test_attention_has_the_same_bits_whoever_shares_a_prefix(target, page_size):
    spans = random_tree(random.Random(page_size), page_size, 24, 300 // page_size)
    kv = by_head(random_kv(target, spans, page_size, 2, 8))
    queries = [target.randn(len(span.tokens), 6, 8) for span in spans]
    alone = [
        cpu.paged_attention(own, kv, on_device([span], page_size, 3, "cpu"), None)
        for span, own in zip(spans, queries, strict=True)
    ]
    batch = on_device(spans, page_size, 3, "cpu")
    assert torch.equal(cpu.paged_attention(torch.cat(queries), kv, batch, None), torch.cat(alone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, FP8], ids=str)
def test_pages_are_copied_as_from_a_plain_pool(dtype):
    torch.set_num_threads(3)
    plain = torch.randn(3, 2, 9, 5, 4, 6).to(dtype)
    pool = cpu.new_pool(plain.shape, dtype, plain.device).copy_(plain)
    data = cpu.gather_pages(pool, torch.tensor([8, 0, 3]))
    assert torch.equal(data.float(), reference.gather_pages(plain, torch.tensor([8, 0, 3])).float())
    cpu.scatter_pages(pool, torch.tensor([1, 8, 2]), data)
    reference.scatter_pages(plain, torch.tensor([1, 8, 2]), data)
    assert torch.equal(pool.float(), plain.float())
    with pytest.raises(IndexError, match="outside the pool of 9"):
        cpu.gather_pages(pool, torch.tensor([9]))


@pytest.mark.parametrize("vocab_size", [1, 50, 9001])
@pytest.mark.parametrize("has_filters", [False, True])
def test_sampling_draws_the_references_tokens(vocab_size, has_filters):
    torch.set_num_threads(3)
    settings = torch.tensor([(0, 0, 1, 0), (1, 0, 1, 0), (9, 7, 1, 0), (1.5, 12, 0.7, 0.05)] * 30)
    logits = 2 * torch.randn(120, vocab_size)
    logits[:40] = logits[:40].round()
    logits[20:60, 1::3] = -float("inf")
    keys = torch.randint(-(2**63), 2**63 - 1, (120,))
    filters = settings[:, 1:].contiguous() if has_filters else None
    batch = SamplingBatch(settings[:, 0].contiguous(), keys, filters)
    assert cpu.sample(logits, batch).tolist() == reference.sample(logits, batch).tolist()
    for junk in ("nan", "inf", "-inf"):
        tokens = cpu.sample(torch.full_like(logits, float(junk)), batch)
        assert all(0 <= token < vocab_size for token in tokens.tolist())


def test_several_threads_may_call_at_once():
    panels, x = (
        cpu.lay_out(PackedWeight.plain(torch.randn(1, 200, 64)), torch.float32),
        torch.randn(9, 64),
    )

    def multiply(threads):
        torch.set_num_threads(threads)
        return cpu.linear(x, panels)

    with ThreadPoolExecutor(3) as callers:
        products = list(callers.map(multiply, [1, 2, 5, 3] * 100))
    assert all(torch.equal(each, products[0]) for each in products)


@pytest.mark.parametrize(
    "x", [torch.zeros(2, 63), torch.zeros(64, 2).T, torch.zeros(2, 64, device="meta")]
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(x):
    with pytest.raises(ValueError, match=r"takes contiguous torch.float32 \[2, 64\]"):
        cpu.linear(x, PackedWeight.plain(torch.zeros(1, 8, 64)))


class TestOptions(OptionsOfOps):
    ops = cpu
