"""The gated delta net, which keeps a state of fixed size where attention keeps KV."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from kvrelay.layers.linear import Linear
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch


class DeltaSettings(Struct):
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    @property
    def group(self) -> int:
        """Counts the value heads that share a key head."""
        return self.linear_num_value_heads // self.linear_num_key_heads

    @property
    def widths(self) -> list[int]:
        """Returns those of one key head's query, key, values and output gates."""
        return [self.linear_key_head_dim] * 2 + [self.group * self.linear_value_head_dim] * 2

    @property
    def state_floats(self) -> int:
        """Counts those of one key head, as `DeltaWeights` lays them out."""
        key, _, values, _ = self.widths
        return (self.linear_conv_kernel_dim - 1) * (2 * key + values) + key * values

    def count_parameters(self, hidden: int) -> int:
        per_head = sum(self.widths) + 2 * self.group + self.widths[-1]
        return hidden * self.linear_num_key_heads * per_head


class GatedDeltaNet:
    """A rank has some of the key heads, so the whole output is the sum of every rank's."""

    def __init__(self, loader: Loader, prefix: str, sizes: DeltaSettings) -> None:
        import torch

        from kvrelay_kernels.states import DeltaWeights

        hidden, key_heads = loader.config.hidden_size, sizes.linear_num_key_heads
        self._kernels, self._sizes, self._hidden = loader.kernels, sizes, hidden
        self._heads = loader.shard.part(key_heads)
        qkvz, gates = self.stored_as(prefix)
        self.qkvz, self.gates = Linear(loader, qkvz), Linear(loader, gates)
        values = self._by_head("", sizes.widths[-1])
        output = Projection.row_parallel(f"{prefix}.out_proj", hidden, values.shape[0], values.rows)
        self.output = Linear(loader, [output])

        convolved = Projection.fused("", [self._by_head("", each) for each in sizes.widths[:3]])
        shape = convolved[0].shape[0], 1, sizes.linear_conv_kernel_dim
        taps = loader.float32(f"{prefix}.conv1d.weight", *shape)[:, 0]
        own, heads = self._by_head("", sizes.group).rows, sizes.linear_num_value_heads
        self.weights = DeltaWeights(
            taps=torch.cat([taps[each.rows] for each in convolved]).T.contiguous(),
            rates=-loader.float32(f"{prefix}.A_log", heads)[own].exp(),
            step_bias=loader.float32(f"{prefix}.dt_bias", heads)[own].clone(),
            norm=loader.float32(f"{prefix}.norm.weight", sizes.linear_value_head_dim),
            key_dim=sizes.linear_key_head_dim,
            eps=loader.config.norm_eps,
        )

    def stored_as(self, prefix: str) -> tuple[list[Projection], list[Projection]]:
        """Says where the checkpoint has the projections of `gated_delta`'s two inputs."""
        *qkv, z = (self._by_head(f"{prefix}.in_proj_z", each) for each in self._sizes.widths)
        gates = [self._by_head(f"{prefix}.in_proj_{each}", self._sizes.group) for each in "ba"]
        return [*Projection.fused(f"{prefix}.in_proj_qkv.weight", qkv), z], gates

    def __call__(self, x: Tensor, batch: RaggedBatch, states: Tensor) -> Tensor:
        """`x` and the result are `[tokens, hidden]`, and `states` is this layer of the pool."""
        return self.output(self.project(x, batch, states))

    def project(self, x: Tensor, batch: RaggedBatch, states: Tensor) -> Tensor:
        """Advances the states, and returns `[tokens, value_heads * value_dim]`."""
        assert batch.states is not None
        inputs = self.qkvz(x), self.gates(x)
        return self._kernels.gated_delta(*inputs, states[0, :, 0], batch.states, self.weights)

    def _by_head(self, prefix: str, width: int) -> Projection:
        part = slice(self._heads.start * width, self._heads.stop * width)
        outputs = self._sizes.linear_num_key_heads * width
        return Projection.column_parallel(prefix, outputs, self._hidden, part)


class InterleavedDeltaNet(GatedDeltaNet):
    """Its checkpoint has two matrices, in each of which one key head's rows lie together."""

    def stored_as(self, prefix: str) -> tuple[list[Projection], list[Projection]]:
        def gathered(name: str, widths: list[int]) -> list[Projection]:
            whole = self._by_head(f"{prefix}.{name}", sum(widths))
            return [part for each in whole.deinterleaved(widths) for part in each]

        sizes = self._sizes
        return gathered("in_proj_qkvz", sizes.widths), gathered("in_proj_ba", [sizes.group] * 2)
