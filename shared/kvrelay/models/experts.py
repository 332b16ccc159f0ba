"""A layer's mixture of experts. Every rank routes alike, and has part of each expert's width."""

from typing import NamedTuple

from torch import Tensor

from kvrelay.models.config import Mixture
from kvrelay.models.formats import Projection
from kvrelay.models.linear import hold
from kvrelay.models.loader import Loader
from kvrelay_kernels import Kernels, complete


class Names(NamedTuple):
    """A block's tensors. With no `{}` for an expert's number, a tensor stacks all the experts."""

    block: str
    router: str
    gate: str
    up: str  # the second half of the gate's tensor, if they have one name
    down: str


_FUSED = "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"
_GRANITE = "input_linear.weight", "input_linear.weight", "output_linear.weight"
NAMINGS = (
    Names("mlp", "gate.weight", *(f"experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down"))),
    Names("block_sparse_moe", "gate.weight", *(f"experts.{{}}.w{x}.weight" for x in (1, 3, 2))),
    Names("block_sparse_moe", "router.layer.weight", *_GRANITE),
    # As transformers holds them in memory, and saves them if it is asked to.
    Names("mlp", "gate.weight", *_FUSED),
    Names("block_sparse_moe", "router.weight", *_FUSED),
)


class Experts:
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        mixture: Mixture,
        hidden: int,
        part: slice,
        kernels: Kernels,
    ) -> None:
        kernels = complete(kernels)
        self._mixture, self._kernels = mixture, kernels
        count, wide, whole = mixture.experts, mixture.width, slice(0, hidden)
        namings = [[f"{prefix}.{block}.{name}" for name in names] for block, *names in NAMINGS]
        # The best match and not a full one, so that a tensor that is missing gets named.
        router, gate, up, down = max(
            namings, key=lambda names: sum(loader.has(name.format(0)) for name in names)
        )

        def each(
            name: str, shape: tuple[int, int], rows: slice, columns: slice
        ) -> list[Projection]:
            if "{}" in name:
                return [
                    Projection(name.format(index), shape, rows, columns) for index in range(count)
                ]
            return [
                Projection(name, (count, *shape), rows, columns, index) for index in range(count)
            ]

        ups_start = wide if up == gate else 0
        shape = ups_start + wide, hidden
        gates = each(gate, shape, part, whole)
        ups = each(up, shape, slice(ups_start + part.start, ups_start + part.stop), whole)
        downs = each(down, (hidden, wide), whole, part)
        scores = loader.plain(Projection.whole(router, count, hidden))
        self._router, self._dtype = (
            hold(scores, scores.dtype, kernels, loader.storage),
            scores.dtype,
        )
        self.gate_up = loader.keep(loader.stacked(list(zip(gates, ups, strict=True))), kernels)
        self.down = loader.keep(loader.stacked([[projection] for projection in downs]), kernels)
        self.nbytes = self._router.nbytes + self.gate_up.nbytes + self.down.nbytes

    @property
    def router(self) -> Tensor:
        return self._router.weights()[0].to(self._dtype)

    def __call__(self, x: Tensor, slots: Tensor | None = None) -> Tensor:
        logits, mixture = self._kernels.linear(x, self._router), self._mixture
        return self._kernels.mix_experts(
            x, logits, self.gate_up, self.down, mixture.top_k, mixture.normalize, slots=slots
        )
