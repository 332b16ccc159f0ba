"""The token embedding and the output head. Rank 0 alone has them, since it alone samples."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


HEAD = "lm_head.weight"


class Lookup:
    def __init__(self, loader: Loader, prefix: str, rows: int, width: int) -> None:
        shard = loader.shard
        self._part = slice(0, 0 if shard.rank else rows), slice(0, width)
        table, self.dtype = loader.narrow(
            Projection(f"{prefix}.weight", (rows, width), *self._part)
        )
        self.device = table.device
        self.table = loader.keep_plain(table, self.dtype)
        self._kernels, self._shard, self._hidden_size = loader.kernels, shard, width

    def __call__(self, tokens: Tensor, input_embeds: tuple[Tensor, Tensor] | None) -> Tensor:
        """Returns `[tokens, hidden]`, on every rank."""
        if self._shard.rank:
            x = tokens.new_zeros(len(tokens), self._hidden_size, dtype=self.dtype)
        else:
            x = self._kernels.embed(tokens, self.table, self.dtype)
            x = x.index_copy_(0, *input_embeds) if input_embeds else x
        return self._shard.all_reduce(x)


class Embedding(Lookup):
    def __init__(self, loader: Loader, prefix: str) -> None:
        config = loader.config
        shape = config.vocab_size, config.hidden_size
        super().__init__(loader, prefix, *shape)
        self.head = self.table
        name = next(filter(loader.has, (HEAD, f"language_model.{HEAD}")), None)
        if name or not config.tied_embeddings:
            head = loader.plain(Projection(name or HEAD, shape, *self._part))
            # A tied checkpoint may store both.
            if not (config.tied_embeddings and head.equal(self.table.weights()[0].to(self.dtype))):
                self.head = loader.keep_plain(head)

    def logits(self, hidden: Tensor) -> Tensor:
        """Takes `[rows, hidden]` to float32 `[rows, vocabulary]`."""
        return self._kernels.linear(hidden, self.head).float()
