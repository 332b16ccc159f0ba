"""The feed-forward block of a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.weights.shard import Projection

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.config.model import MoeConfig
    from kvrelay.weights.loader import Loader
    from kvrelay_kernels.matrix import PackedWeight


class ExpertNames(NamedTuple):
    """These name a block's tensors. Without `{}` for an expert's number, a tensor stacks all."""

    block: str  # empty if they lie in the layer itself
    router: str
    gate: str
    up: str  # the second half of the gate's tensor, if they have one name
    down: str


# transformers holds every family's experts in these two tensors, and can be asked to save them so.
STACKED = "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"
SEPARATE = [f"experts.{{}}.{each}_proj.weight" for each in ("gate", "up", "down")]
NUMBERED = [f"experts.{{}}.{each}.weight" for each in ("w1", "w3", "w2")]
USUAL_NAMES = (
    ExpertNames("mlp", "gate.weight", *SEPARATE),
    ExpertNames("mlp", "gate.weight", *STACKED),
)


class Moe:
    """Every rank routes alike and has part of each expert's width, so their outputs are summed."""

    def __init__(
        self,
        loader: Loader,
        layer_prefix: str,
        moe: MoeConfig,
        namings: Sequence[ExpertNames] = USUAL_NAMES,
    ) -> None:
        """The checkpoint may name its tensors in any of the ways in `namings`."""
        from kvrelay_kernels.options import USUAL_EXPERTS

        self._kernels, self._moe, self.options = loader.kernels, moe, USUAL_EXPERTS
        hidden, part = loader.config.hidden_size, loader.mlp_part(moe.width)
        whole, experts = slice(0, hidden), range(moe.experts)
        blocks = [f"{layer_prefix}.{each.block}".removesuffix(".") for each in namings]
        spelled = [
            [block, *(f"{block}.{name}" for name in names[1:])]
            for block, names in zip(blocks, namings, strict=True)
        ]
        # The best match is taken even if it is not a full one, so that a missing tensor gets named.
        self.prefix, router, gate, up, down = max(
            spelled, key=lambda names: sum(loader.has(name.format(0)) for name in names)
        )

        def projections(
            name: str, shape: tuple[int, int], rows: slice, columns: slice
        ) -> list[Projection]:
            if "{}" in name:
                return [Projection(name.format(each), shape, rows, columns) for each in experts]
            return [
                Projection(name, (moe.experts, *shape), rows, columns, each) for each in experts
            ]

        ups_start = moe.width if up == gate else 0
        shape = ups_start + moe.width, hidden
        gates = projections(gate, shape, part, whole)
        ups = projections(up, shape, slice(ups_start + part.start, ups_start + part.stop), whole)
        downs = projections(down, (hidden, moe.width), whole, part)
        self.router = self.load_router(loader, router)
        self.gate_up = loader.keep(loader.stacked(list(zip(gates, ups, strict=True))))
        self.down = loader.keep(loader.stacked([[projection] for projection in downs]))

    def load_router(self, loader: Loader, name: str) -> PackedWeight:
        whole = Projection.whole(name, self._moe.experts, loader.config.hidden_size)
        return loader.keep_plain(loader.plain(whole))

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        """`x` and the result are `[tokens, hidden]`. A negative one of `slots` marks padding."""
        return self.mix(x, self.route(x), slots)

    def route(self, x: Tensor) -> Tensor:
        """Returns `[tokens, experts]` of logits."""
        return self._kernels.linear(x, self.router)

    def mix(self, x: Tensor, logits: Tensor, slots: Tensor | None) -> Tensor:
        moe = self._moe
        return self._kernels.mix_experts(
            x,
            logits,
            self.gate_up,
            self.down,
            moe.top_k,
            moe.normalize,
            slots=slots,
            options=self.options,
        )
