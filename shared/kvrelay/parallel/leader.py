"""Rank 0's runner, which looks to an engine like that of a whole model."""

from collections.abc import Sequence

from torch import Tensor

from kvrelay.engine.graphs import Capture
from kvrelay.engine.runner import ModelRunner
from kvrelay.models.decoder import Decoder, Embeddings
from kvrelay.models.shard import Shard, width
from kvrelay.models.vision import VisionTower
from kvrelay.parallel.commands import CaptureGraphs, MakePool, ReadPages, Run, WritePages
from kvrelay.parallel.followers import Followers
from kvrelay.parallel.group import on_every_rank, receive, send
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay_kernels.batch import Span

HEADS = -2  # the dimension of pages that the ranks divide


class LeadRunner(ModelRunner):
    def __init__(
        self,
        followers: Followers,
        model: Decoder,
        fingerprint: Fingerprint,
        capacity: Capacity,
        *,
        kv_only: bool,
        tower: VisionTower | None,
    ) -> None:
        followers.tell(MakePool(fingerprint, capacity))
        super().__init__(model, fingerprint, capacity, kv_only=kv_only, tower=tower)
        self._followers = followers
        size = model.shard.size
        self._heads = [Shard(rank, size).kv_heads(self.config) for rank in range(size)]

    def run(
        self,
        spans: Sequence[Span],
        sampled: Tensor | None = None,
        embeddings: Embeddings | None = None,
    ) -> Tensor:
        shapes = [(len(span.tokens), span.start, list(span.pages)) for span in spans]
        self._followers.tell(Run(shapes, is_eager=embeddings is not None))
        return super().run(spans, sampled, embeddings)

    def capture_graphs(self, capture: Capture) -> None:
        self._followers.tell(CaptureGraphs())
        super().capture_graphs(on_every_rank(capture, self.device))

    def read_pages(self, pages: Sequence[int]) -> Tensor:
        self._followers.tell(ReadPages(list(pages)))
        whole = self.pool.new_empty(len(pages), *self.page_shape)
        for rank, part in enumerate(self._parts(whole)):
            part.copy_(
                receive(part.new_empty(part.shape), rank) if rank else super().read_pages(pages)
            )
        return whole

    def write_pages(self, pages: Sequence[int], data: Tensor) -> None:
        self._followers.tell(WritePages(list(pages)))
        own, *others = self._parts(data)
        for rank, part in enumerate(others, 1):
            send(part, rank)
        super().write_pages(pages, own.contiguous())

    def _parts(self, pages: Tensor) -> list[Tensor]:
        return [pages.narrow(HEADS, heads.start, width(heads)) for heads in self._heads]
