"""One rank's slots for LoRA adapters, beside each matrix that an adapter may change."""

import re
from collections.abc import Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from kvrelay.errors import StartupError
from kvrelay.protocol.messages import Adapter
from kvrelay.weights.peft import AdapterSource
from kvrelay.weights.shard import Projection, width
from kvrelay_kernels.lora import LoraWeights

# Checkpoints and adapters nest the language model in several ways, so names are compared after it.
_LAYERS = r"(?:(?:model|language_model|text_model)\.)*(?P<key>layers\.\d+\..+)"
_IN_CHECKPOINT = re.compile(rf"{_LAYERS}\.weight")
_IN_ADAPTER = re.compile(rf"base_model\.model\.(?P<module>{_LAYERS})\.lora_[AB]\.weight")
_TOWER = re.compile(r"vision|visual|audio|multi_modal")


class HostAdapter(NamedTuple):
    ranks: dict[str, int]  # of the projections that it changes
    weights: Tensor  # for each in turn, the flat `[rank, inputs]` and then the `[outputs, rank]`


class _Part(NamedTuple):
    """It is the rows that one of a checkpoint's tensors gives to a fused matrix."""

    weights: LoraWeights
    number: int
    first_output: int
    projections: list[Projection]


class AdapterSlots:
    def __init__(
        self, source: AdapterSource, count: int, max_rank: int, like: Tensor, *, has_tower: bool
    ) -> None:
        self.source, self.count = source, count
        self.tiles: Tensor | None = None  # of the forward pass that is being run, if it has any
        self._max_rank, self._has_tower = max_rank, has_tower
        self.like = like if like.is_cuda else like.float()
        self._parts: dict[str, list[_Part]] = {}  # a tensor's rows may go to several matrices
        self._matrices: list[LoraWeights] = []

    def add_matrix(self, projections: Sequence[Projection]) -> LoraWeights | None:
        """Makes room for adapters of a matrix, if it is in one of the model's layers."""
        runs = [list(run) for _, run in groupby(projections, attrgetter("name"))]
        keys = [match["key"] for run in runs if (match := _IN_CHECKPOINT.fullmatch(run[0].name))]
        if not keys:
            return None
        widths = [sum(width(each.rows) for each in run) for run in runs]
        inputs = width(projections[0].columns)
        weights = LoraWeights.zeros(self.count, self._max_rank, inputs, widths, self.like)
        for index, (key, first) in enumerate(
            zip(keys, accumulate(widths, initial=0), strict=False)
        ):
            self._parts.setdefault(key, []).append(_Part(weights, index, first, runs[index]))
        self._matrices.append(weights)
        return weights

    def read(self, adapter: Adapter) -> HostAdapter:
        """It may run on any thread. Raises StartupError for what would not be run exactly."""
        files = self.source.read(adapter)
        try:
            tensors = safetensors.torch.load(files.safetensors)
            ranks: dict[str, int] = {}
            flat: list[Tensor] = []
            for name in sorted(tensors):
                if _TOWER.search(name) and not self._has_tower:
                    continue
                key, module = self._match(name)
                if key not in ranks:
                    down, up = self._factors(tensors, key, module)
                    ranks[key] = len(down)
                    flat += down.flatten(), up.flatten() * files.config.scale(module, len(down))
            if not ranks:
                raise StartupError("it changes none of the model's layers")
        except (StartupError, safetensors.SafetensorError) as error:
            raise StartupError(f"adapter {adapter.name}: {error}") from error
        weights = torch.cat(flat).to(self.like.dtype)
        return HostAdapter(ranks, weights.pin_memory() if self.like.is_cuda else weights)

    def write(self, slot: int, ranks: dict[str, int], weights: Tensor) -> None:
        """Takes a `HostAdapter`'s fields, with the weights on the device."""
        for matrix in self._matrices:
            for tensor in (matrix.down, matrix.up, matrix.ranks):
                tensor[slot].zero_()
        for key, rank in ranks.items():
            outputs, inputs = self._parts[key][0].projections[0].shape
            sizes = [rank * inputs, rank * outputs, len(weights) - rank * (inputs + outputs)]
            down, up, weights = weights.split(sizes)
            for matrix, index, first, projections in self._parts[key]:
                matrix.ranks[slot, index].fill_(rank)
                columns = down.view(rank, inputs)[:, projections[0].columns]
                matrix.down[slot, index, :, :rank] = columns.T
                rows = torch.cat([up.view(outputs, rank)[each.rows] for each in projections])
                matrix.up[slot, :rank, first : first + len(rows)] = rows.T

    def _match(self, name: str) -> tuple[str, str]:
        if (match := _IN_ADAPTER.fullmatch(name)) and match["key"] in self._parts:
            return match["key"], match["module"]
        what = "adapters on experts are" if "expert" in name else "it is"
        raise StartupError(
            f"it has the tensor {name[:200]!r}, and {what} not supported: only the dense "
            "projections of this model's layers can be adapted"
        )

    def _factors(self, tensors: dict[str, Tensor], key: str, module: str) -> tuple[Tensor, Tensor]:
        down, up = (tensors.get(f"base_model.model.{module}.lora_{x}.weight") for x in "AB")
        if down is None or up is None:
            raise StartupError(f"{module} needs both lora_A and lora_B")
        outputs, inputs = self._parts[key][0].projections[0].shape
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not len(down):
            raise StartupError(
                f"{module} has factors of {list(up.shape)} and {list(down.shape)}, and this "
                f"model's matrix is {[outputs, inputs]}; it was made for another base"
            )
        if len(down) > self._max_rank:
            raise StartupError(
                f"its rank {len(down)} is more than --max-lora-rank {self._max_rank}"
            )
        down, up = down.float(), up.float()
        if not (down.isfinite().all() and up.isfinite().all()):
            raise StartupError(f"{module} has weights that are NaN or infinite")
        return down, up
