"""A layer for multi-token prediction (MTP), which guesses the token after the next.

Its input at a position is that position's token and the model's hidden state of the position
before. So its KV there depends on no later token, and can live in pages that are named by content.
The first position has no such input, and no other attends to it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.layers.gated_delta import GatedDeltaNet
from kvrelay.layers.linear import Linear
from kvrelay.layers.norm import RmsNorm
from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.layers.decoder import DecoderLayer
    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.batch import RaggedBatch


class MtpNames(NamedTuple):
    """These begin the names of its tensors."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    norm: str

    @classmethod
    def in_layer(cls, prefix: str) -> MtpNames:
        """DeepSeek and GLM store it as one more of the model's layers."""
        norms = f"{prefix}.enorm", f"{prefix}.hnorm"
        return cls(*norms, f"{prefix}.eh_proj", prefix, f"{prefix}.shared_head.norm")


class MtpLayer:
    def __init__(
        self, loader: Loader, names: MtpNames, block: DecoderLayer, norm_offset: float
    ) -> None:
        self.embedding_norm, self.hidden_norm, self.norm = (
            RmsNorm(loader, name, offset=norm_offset)
            for name in (names.embedding_norm, names.hidden_norm, names.norm)
        )
        hidden = loader.config.hidden_size
        projection = Projection.whole(f"{names.projection}.weight", hidden, 2 * hidden)
        self.projection, self.block = Linear(loader, [projection]), block
        assert not isinstance(block.attention, GatedDeltaNet)
        block.attention.options = replace(block.attention.options, hides_first_key=True)

    def __call__(self, x: Tensor, previous: Tensor, batch: RaggedBatch, kv: Tensor) -> Tensor:
        """The embeddings `x`, the hidden states before them and the result: `[tokens, hidden]`."""
        return self.norm(*self.block(self._join(x, previous), None, batch, kv))[0]

    def store_kv(self, x: Tensor, previous: Tensor, batch: RaggedBatch, kv: Tensor) -> None:
        self.block.store_kv(self._join(x, previous), None, batch, kv)

    def _join(self, x: Tensor, previous: Tensor) -> Tensor:
        import torch

        normed = self.embedding_norm(x, None)[0], self.hidden_norm(previous, None)[0]
        return self.projection(torch.cat(normed, dim=1))
