"""Low-rank adapters, a tile and a part at a time."""

from itertools import pairwise

from torch import Tensor

from kvrelay_kernels.lora import NONE, LoraWeights


def add_lora(x: Tensor, out: Tensor, weights: LoraWeights, tiles: Tensor) -> None:
    for slot, *listed in tiles.tolist():
        tokens = [each for each in listed if each != NONE]
        for part, (start, end) in enumerate(pairwise(weights.bounds.tolist()) if tokens else ()):
            low = x[tokens].float() @ weights.down[slot, part].float()
            added = low @ weights.up[slot, :, start:end].float()
            out[tokens, start:end] = (out[tokens, start:end] + added).to(out.dtype)
