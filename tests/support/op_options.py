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
from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.options import GELU, Activation, AttentionOptions, ExpertOptions
from tests.support.kernels import on_device, random_kv, random_step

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
