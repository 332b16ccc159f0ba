from dataclasses import replace

import pytest
import torch

from kvrelay_kernels import reference, triton_ops
from kvrelay_kernels.batch import BatchLayout
from kvrelay_kernels.triton_ops import expand_kv
from tests.support.kernels import random_step

E4M3 = torch.float8_e4m3fn
FINITE = torch.arange(127, dtype=torch.uint8).view(E4M3).float()


def as_bytes(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("ops", [triton_ops, reference])
def test_storing_rounds_to_the_nearest_and_saturates(target, ops):
    ties = (FINITE[1:] + FINITE[:-1]) / 2
    beyond = torch.tensor([1e-6, 449, 465, 500, 6e4])
    sizes = torch.cat([FINITE, ties, ties * 1.02, ties * 0.98, beyond, torch.rand(2)])
    values = torch.cat([sizes, -sizes]).to(target.device, target.dtype).view(8, 1, 128)
    batch, _, pages = random_step([(0, 8)], 4, 1, target.device)
    kv = torch.zeros(2, pages, 4, 1, 128, dtype=E4M3, device=target.device)
    no_rotation = torch.tensor([1.0, 0.0], device=target.device)[:, None].repeat(8, 1, 64)

    queries = ops.rope_and_store(values.repeat(1, 3, 1), kv, batch, no_rotation, None, 0.0)
    assert torch.equal(queries, values)
    expected = values.clamp(-448, 448).to(E4M3).float()
    for half in kv:
        assert torch.equal(half.float().flatten(0, 1)[batch.slots], expected)


@pytest.mark.parametrize("ops", [triton_ops, reference])
def test_attention_reads_every_value_exactly(target, ops):
    batch, spans, pages = random_step([(0, 1)], 4, 1, target.device)
    values = torch.cat([FINITE, -FINITE, torch.zeros(2)]).view(1, 4, 64).to(target.device)
    kv = torch.zeros(2, pages, 4, 4, 64, device=target.device)
    kv[1, spans[0].pages[0], :1] = values
    out = ops.paged_attention(target.randn(1, 4, 64), kv.to(E4M3), batch, None)
    assert torch.equal(out.float(), values)


@pytest.mark.parametrize("ops", [triton_ops, reference])
def test_attention_equals_that_over_the_same_values_in_the_models_dtype(target, ops):
    batch, _, pages = random_step([(150, 1), (33, 2), (95, 37)], 16, 3, target.device)
    kv = target.randn(2, pages, 16, 2, 64).to(E4M3)
    queries = target.randn(40, 6, 64)
    target.assert_close(
        ops.paged_attention(queries, kv, batch, None),
        reference.paged_attention(queries, kv.to(target.dtype), batch, None),
    )


@pytest.mark.parametrize("ops", [triton_ops, reference])
def test_pages_move_byte_for_byte(device, ops):
    before = torch.randint(256, (3, 2, 9, 16, 5, 64), dtype=torch.uint8, device=device)
    pool = before.clone().view(E4M3)
    pages = torch.tensor([7, 0, 4], dtype=torch.int32, device=device)
    data = ops.gather_pages(pool, pages)
    assert data.dtype == E4M3
    ops.scatter_pages(pool, pages + 1, data)
    before[:, :, pages + 1] = before[:, :, pages]
    assert torch.equal(as_bytes(pool), before)


def test_only_the_pages_of_long_tiles_are_expanded_and_no_bit_changes(target, monkeypatch):
    monkeypatch.setattr(expand_kv, "current_target", lambda: None)
    layout = BatchLayout(24, 2, 2)
    batch, spans, pages = random_step([(20, 1), (30, 20)], 16, 3, target.device, layout)
    # A graph's input ends with whatever earlier steps left there, which need not be page ids.
    batch = replace(batch, pages=torch.cat([batch.pages, batch.pages.new_full([2], 2**30)]))
    kv, queries = target.randn(2, pages, 16, 2, 24).to(E4M3), target.randn(24, 6, 24)

    expanded, table = expand_kv.for_long_tiles(kv, batch, target.dtype)
    assert expanded.dtype == target.dtype
    assert torch.equal(expanded[:, table[2:6]], kv.to(target.dtype)[:, spans[1].pages])
    with_scratch = triton_ops.paged_attention(queries, kv, batch, None)[:21]
    monkeypatch.setattr(expand_kv, "MAX_SCRATCH_BYTES", expanded.nbytes - 1)
    assert expand_kv.for_long_tiles(kv, batch, target.dtype)[0] is kv
    assert torch.equal(triton_ops.paged_attention(queries, kv, batch, None)[:21], with_scratch)
