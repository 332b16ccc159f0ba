"""Checks of the ops' options against the reference, for any back end."""

from dataclasses import replace

import pytest
import torch

from kvrelay.config.model import Rope
from kvrelay.config.quantization import QuantizationConfig
from kvrelay.layers.rotary import cos_sin_table
from kvrelay.weights.quant.online import quantize
from kvrelay.weights.quant.values import to_matrix
from kvrelay_kernels import reference
from kvrelay_kernels.batch import Span
from kvrelay_kernels.lora import NONE, LoraWeights, pack_tiles
from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.options import GELU, Activation, AttentionOptions, ExpertOptions
from kvrelay_kernels.states import DeltaWeights, StateLayout, StateSpan
from tests.support.kernels import on_device, random_kv, random_step, slots_of

CLAMPED = Activation(1.702, limit=1.5, shift=1.0)


class OptionsOfOps:
    """A subclass names the back end, and its folder's `target` the device and dtype."""

    ops = None

    @pytest.mark.parametrize("activation", [GELU, CLAMPED])
    def test_activate(self, target, activation):
        x = target.randn(3, 2 * 37) * 3
        target.assert_close(self.ops.activate(x, activation), reference.activate(x, activation))

    def test_batched_linear(self, target):
        x, weights = target.randn(7, 3, 20).transpose(0, 1), target.randn(3, 70, 20) / 4
        found = self.ops.batched_linear(x, PackedWeight.plain(weights))
        target.assert_close(found, (x.float() @ weights.float().mT).to(x.dtype))

    @pytest.mark.parametrize(
        ("halves", "norms", "rotated"), [(2, 3, 0.5), (2, 2, 0.2), (1, 0, 0.2)]
    )
    def test_rope_in_part_with_normed_values_or_none(self, target, halves, norms, rotated):
        batch, _, pages = random_step([(3, 5), (9, 1)], 4, 3, target.device)
        cos_sin = cos_sin_table(Rope(100.0, partial_rotary_factor=rotated), 40, 16).to(
            target.device
        )
        qkv, weights = (
            target.randn(6, 6 + 2 * halves, 40),
            target.randn(norms, 40) if norms else None,
        )
        ours, theirs = (qkv.new_zeros(halves, pages, 4, 2, 40) for _ in range(2))
        found = self.ops.rope_and_store(qkv, ours, batch, cos_sin, weights, 1e-6)
        target.assert_close(
            found, reference.rope_and_store(qkv, theirs, batch, cos_sin, weights, 1e-6)
        )
        target.assert_close(ours, theirs)

    @pytest.mark.parametrize("kind", ["sinks", "latent", "latent of many heads"])
    def test_attention(self, target, kind):
        """The long context is split, and so goes through the merge."""
        kv_heads, group = {"sinks": (2, 3), "latent": (1, 5)}.get(kind, (1, 20))
        spans = [Span([0] * 9, 2, [0]), Span([0], 0, [1]), Span([0], 1100, range(2, 20))]
        batch = on_device(spans, 64, group, target.device, kv_heads=kv_heads)
        kv, queries = (
            random_kv(target, spans, 64, kv_heads, 40),
            target.randn(11, kv_heads * group, 40),
        )
        options = AttentionOptions(scale=0.2, sinks=target.randn(6).float() + 3)
        if kind != "sinks":
            kv, options = kv[:1].contiguous(), AttentionOptions(scale=0.2, value_dim=32)
        found, expected = (
            ops.paged_attention(queries, kv, batch, None, options=options)
            for ops in (self.ops, reference)
        )
        target.assert_close(found, expected)

    def test_attention_that_hides_the_first_key(self, target):
        spans = [Span([0] * 30, 0, [0]), Span([0], 0, [1]), Span([0] * 2, 1100, range(2, 20))]
        batch, kv = (
            on_device(spans, 64, 3, target.device, kv_heads=1),
            random_kv(target, spans, 64, 1, 16),
        )
        queries, expected = target.randn(33, 3, 16), []
        for span in spans:
            keys, values = kv.flatten(1, 2)[:, slots_of(span, 64), 0].float()
            for at in range(span.start, span.start + len(span.tokens)):
                seen = slice(min(at, 1), at + 1)
                scores = queries[len(expected)].float() @ keys[seen].T / 4
                expected.append(scores.softmax(1) @ values[seen])
        for ops in (self.ops, reference):
            options = AttentionOptions(hides_first_key=True)
            found = ops.paged_attention(queries, kv, batch, None, options=options)
            target.assert_close(found, torch.stack(expected).to(target.dtype))

    @pytest.mark.parametrize(
        ("key_heads", "group", "key_dim", "value_dim", "taps"),
        [(1, 2, 12, 40, 4), (2, 1, 16, 7, 2)],
    )
    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold garbage
    def test_gated_delta(self, target, key_heads, group, key_dim, value_dim, taps):
        """It has long and short spans, stores on the way and in place, drafts, and padding."""
        heads, own = key_heads * group, 2 * key_dim + group * value_dim
        spans = [StateSpan(53, 1, [(1, 2), (40, 3), (53, 1)]), StateSpan(1, 4, [(1, 4)])]
        spans += StateSpan(4, 5, [(2, 6)]), StateSpan(2)
        layout = StateLayout(63, 6)
        batch = layout.view(torch.from_numpy(layout.pack(spans)).to(target.device))
        weights = DeltaWeights(
            taps=target.randn(taps, key_heads * own).float(),
            rates=-target.randn(heads).float().abs() / 8,
            step_bias=target.randn(heads).float(),
            norm=target.randn(value_dim).float() / 4,
            key_dim=key_dim,
            eps=0.01,
        )
        rows = (
            target.randn(63, key_heads * own + heads * value_dim),
            3 * target.randn(63, 2 * heads),
        )
        before = target.randn(8, key_heads, (taps - 1) * own + group * key_dim * value_dim).float()
        results = []
        for ops in (self.ops, reference):
            out = ops.gated_delta(*rows, states := before.clone(), batch, weights)
            results.append((out[:60], states))
            assert (states != before).any(dim=(1, 2)).nonzero().flatten().tolist() == [
                1,
                2,
                3,
                4,
                6,
            ]
        target.assert_close(*results)

    @pytest.mark.parametrize(("inputs", "widths"), [(530, [70, 5, 33]), (7, [16])])
    def test_add_lora(self, target, inputs, widths):
        lengths, slots = [19, 2, 1, 3, 1], [2, NONE, 0, 2, 1]
        x, before = target.randn(26, inputs), target.randn(26, sum(widths))
        weights = LoraWeights.zeros(3, 40, inputs, widths, x if x.is_cuda else x.float())
        of_token = torch.tensor(slots).repeat_interleave(torch.tensor(lengths)).to(x.device)
        expected = before.to(torch.float32, copy=True)
        for slot, ranks in enumerate([(40, 3, 16), (0, 17, 0), (8, 8, 8)]):
            for part, (start, end) in enumerate(weights.bounds.unfold(0, 2, 1).tolist()):
                weights.ranks[slot, part] = rank = ranks[part]
                down, up = target.randn(inputs, rank) / 16, target.randn(rank, end - start) / 8
                weights.down[slot, part, :, :rank], weights.up[slot, :rank, start:end] = down, up
                added = x.float() @ down.float() @ up.float()
                expected[:, start:end] += added * (of_token == slot)[:, None]
        tiles = torch.from_numpy(pack_tiles(lengths, slots, room=6)).to(x.device)
        for ops in (self.ops, reference):
            ops.add_lora(x, out := before.clone(), weights, tiles)
            target.assert_close(out, expected.to(out.dtype))

    @pytest.mark.parametrize(("format", "normalize"), [("nvfp4", True), ("int8", False)])
    def test_experts_with_groups_scales_and_biases(self, target, format, normalize):
        def stack(outputs, inputs):
            scheme = QuantizationConfig(format, 16)
            each = [
                to_matrix([quantize(target.randn(outputs, inputs) / 8, scheme)], target.dtype)
                for _ in range(12)
            ]
            tensors = {x: torch.cat([y.tensors[x] for y in each]) for x in each[0].tensors}
            return replace(each[0], shape=(12, outputs, inputs), **tensors)

        options = ExpertOptions(
            activation=CLAMPED,
            choice_bias=target.randn(12).float() / 4,
            groups=3,
            top_groups=2,
            scales=target.randn(12).float() / 2,
            gate_up_bias=target.randn(12, 96),
            down_bias=target.randn(12, 80),
        )
        logits = torch.randn(5, 12, device=target.device)
        given = target.randn(5, 80), logits, stack(96, 80), stack(80, 48), 3, normalize
        found, expected = (
            ops.mix_experts(*given, options=options) for ops in (self.ops, reference)
        )
        target.assert_close(found, expected)

    @pytest.mark.parametrize("format", ["nvfp4", "int8"])
    @pytest.mark.parametrize("rows", [1, 5, 512])
    def test_products(self, target, format, rows):
        weights, x = target.randn(70, 80) / 8, target.randn(rows, 80)
        matrix = to_matrix([quantize(weights, QuantizationConfig(format, 16))], target.dtype)
        expected = reference.quantized_matmul(x, matrix)
        assert (expected - x @ weights.T).norm() < 0.15 * expected.norm()
        target.assert_close(self.ops.quantized_matmul(x, matrix), expected)
