"""The rows that stand in for a step's image tokens.

Only tiles that a step's chunks reach go through the tower, so an image whose pages are cached costs
nothing. Two kinds of tile are needed again, and their rows are kept: one that a chunk ends inside,
and an image's last, whose end shares a page with whatever is asked about the image.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.config.worker import KEPT_IMAGE_BYTES
from kvrelay.device import stage, upload
from kvrelay.engine.scheduler import Chunk, S
from kvrelay.engine.sequence import Sequence
from kvrelay.models.base import Model
from kvrelay.models.vision import VisionTower
from kvrelay.protocol.images import Tile, digest_of
from kvrelay.protocol.messages import TileRows

Embeddings = tuple[Tensor, Tensor]  # as `ForwardBatch.input_embeds`
_Key = tuple[bytes, bytes]  # a root, so that tenants share nothing, and a tile's digest


class PendingRows(NamedTuple):
    """A tile's rows, whose copy to the host has been queued on the current stream."""

    root: bytes
    digest: bytes
    data: Tensor  # uint8 [tile_tokens, bytes of a row]

    def message(self) -> TileRows:
        """The caller must have waited for the copy."""
        return TileRows(self.root, self.digest, self.data.numpy().tobytes())


class ImageEmbeddings:
    def __init__(self, tower: VisionTower, model: Model, step_tokens: int) -> None:
        self.tiles_run = 0
        self.step_tiles = tower.tiles_per_step(step_tokens)
        self._tower, self._model = tower, model
        self._tile_bytes = tower.tile_tokens * model.config.hidden_size * tower.dtype.itemsize
        self._kept: OrderedDict[_Key, Tensor] = OrderedDict()  # least recently used first

    def find_misplaced(self, sequence: Sequence) -> str | None:
        """Tiles must lie in order, on image tokens. The last may go on past a prefix's end."""
        free_from = 0
        for tile in sequence.tiles:
            if tile.start < free_from or tile.end - tile.start != self._tower.tile_tokens:
                return "an image's tiles overlap, or are not of this model's length"
            if set(sequence.tokens[tile.start : tile.end]) - {self._model.config.image_token}:
                return "an image does not lie on image tokens"
            free_from = tile.end
        return None

    def find_bad_pixels(self, chunk: Chunk[S]) -> str | None:
        """This is asked just before a chunk runs, since most pixels never need to be hashed."""
        sequence, start, end = chunk
        for tile in sequence.tiles_within(start, end):
            if (sequence.root, tile.digest) not in self._kept and (
                len(tile.pixels) != math.prod(self._tower.tile_shape)
                or digest_of(tile.pixels) != tile.digest
            ):
                return "an image's pixels are missing, or do not match its name"
        return None

    def for_step(self, chunks: list[Chunk[S]]) -> Embeddings | None:
        reached = [
            ((chunk.sequence.root, tile.digest), tile, chunk, first_row)
            for chunk, first_row in _with_first_rows(chunks)
            for tile in chunk.sequence.tiles_within(chunk.start, chunk.end)
        ]
        if not reached:
            return None
        found = {key: self._kept[key] for key, *_ in reached if key in self._kept}
        lacking = {key: tile for key, tile, *_ in reached if key not in found}
        found.update(zip(lacking, self._run_tower([*lacking.values()]), strict=True))

        rows: list[int] = []
        values = []
        for key, tile, (sequence, start, end), first_row in reached:
            first, last = max(start, tile.start), min(end, tile.end)
            rows += range(first_row + first - start, first_row + last - start)
            values.append(found[key][first - tile.start : last - tile.start])
            if last < tile.end or any(tile is image[-1] for image in sequence.images):
                self._keep(key, found[key].clone())  # a view would hold its whole batch
        return upload(rows, np.int64, self._tower.device), torch.cat(values)

    def start_downloads(self, sequence: Sequence) -> Iterator[PendingRows]:
        """Copies the kept rows that whoever goes on from the sequence's pages is likely to need."""
        for *_, tile in sequence.images:
            # Without pixels, the asker has had its pages all along.
            if tile.pixels and (rows := self._kept.get((sequence.root, tile.digest))) is not None:
                data = rows.view(torch.uint8).to("cpu", non_blocking=True)
                yield PendingRows(sequence.root, tile.digest, data)

    def receive(self, message: TileRows) -> None:
        if len(message.rows) == self._tile_bytes:
            data = upload(np.frombuffer(message.rows, np.uint8), np.uint8, self._tower.device)
            rows = data.view(self._tower.dtype).view(self._tower.tile_tokens, -1)
            self._keep((message.root, message.digest), rows)

    def flush(self) -> None:
        self._kept.clear()

    def warm_up(self) -> None:
        shape = self.step_tiles, *self._tower.tile_shape
        self._tower.embed(torch.zeros(shape, dtype=torch.uint8, device=self._tower.device))

    def _keep(self, key: _Key, rows: Tensor) -> None:
        self._kept[key] = rows
        self._kept.move_to_end(key)
        if len(self._kept) * self._tile_bytes > KEPT_IMAGE_BYTES:
            self._kept.popitem(last=False)

    def _run_tower(self, tiles: list[Tile]) -> Iterator[Tensor]:
        tower = self._tower
        # The tower runs on torch's ops, whose bits on CPU would depend on the tiles beside a tile.
        size = 1 if tower.device.type == "cpu" else self.step_tiles
        for first in range(0, len(tiles), size):
            batch = tiles[first : first + size]
            pixels = np.stack([np.frombuffer(tile.pixels, np.uint8) for tile in batch])
            on_device = stage(pixels, tower.device).to(tower.device, non_blocking=True)
            self.tiles_run += len(batch)
            yield from tower.embed(on_device.view(-1, *tower.tile_shape), self._count_layer)

    def _count_layer(self) -> None:
        self._model.layers_run += 1  # or a slow tower would look like a hung step


def _with_first_rows(chunks: list[Chunk[S]]) -> Iterator[tuple[Chunk[S], int]]:
    row = 0
    for chunk in chunks:
        yield chunk, row
        row += chunk.end - chunk.start
