"""Idefics3's vision tower and connector: transformers' modules, with weights that we load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kvrelay.config.model import read_json
from kvrelay.errors import StartupError
from kvrelay.tokenizer import load_processor
from kvrelay.weights.checkpoint import Weights
from kvrelay.weights.loader import PLAIN, Storage


class VisionTower:
    def __init__(self, folder: Path, weights: Weights, storage: Storage = PLAIN) -> None:
        # Seconds to import, and a text model's workers have no use for it.
        from transformers import AutoConfig
        from transformers.models.idefics3 import modeling_idefics3 as idefics3

        config: Any = AutoConfig.for_model(**read_json(folder / "config.json"))
        self._config = vision = config.vision_config
        with torch.device("meta"):
            self._encoder: Any = idefics3.Idefics3VisionTransformer(vision)
            self._connector = idefics3.Idefics3Connector(config)
        _fill(self._encoder, "model.vision_model", weights, storage)
        _fill(self._connector, "model.connector", weights, storage)
        self.device, self.dtype = self._encoder.device, self._encoder.dtype

        processor = load_processor(folder)
        cutter = processor.image_processor
        side = cutter.max_image_size["longest_edge"]
        self.tile_shape = vision.num_channels, side, side
        self._patches_per_side: int = side // vision.patch_size
        self.tile_patches = self._patches_per_side**2
        self.tile_tokens: int = self.tile_patches // config.scale_factor**2
        if processor.image_seq_len != self.tile_tokens:
            raise StartupError(
                f"the processor in {folder} gives a tile {processor.image_seq_len} tokens, "
                f"but the vision tower makes {self.tile_tokens} rows of it"
            )
        self._scale: float = cutter.rescale_factor if cutter.do_rescale else 1
        self._mean, self._std = (
            torch.tensor(each, device=self.device).view(-1, 1, 1)
            for each in ((cutter.image_mean, cutter.image_std) if cutter.do_normalize else (0, 1))
        )

    def tiles_per_step(self, step_tokens: int) -> int:
        """A patch costs about as much as a token, but a tile cannot be run in parts."""
        return max(1, step_tokens // self.tile_patches)

    def step_bytes(self, step_tokens: int) -> int:
        """Returns a bound on one step's activations, doubled as the decoder's is."""
        width = 8 * self._config.hidden_size + 2 * self._config.intermediate_size
        patches = self.tiles_per_step(step_tokens) * self.tile_patches
        return int(2 * patches * width * self.dtype.itemsize)

    def embed(self, tiles: Tensor, on_layer: Callable[[], None] = lambda: None) -> Tensor:
        """Takes uint8 `[tiles, *tile_shape]` on the device to `[tiles, tile_tokens, hidden]`."""
        pixels = ((tiles * self._scale - self._mean) / self._std).to(self.dtype)
        side = self._patches_per_side
        is_real = torch.ones(len(tiles), side, side, dtype=torch.bool, device=self.device)
        # Not the encoder's own `forward`, which waits for the device to learn that none is padding.
        hidden = self._encoder.embeddings(pixels, is_real)
        for layer in self._encoder.encoder.layers:
            hidden = layer(hidden, None)
            on_layer()
        rows: Tensor = self._connector(self._encoder.post_layernorm(hidden))
        return rows


def _fill(module: nn.Module, prefix: str, weights: Weights, storage: Storage) -> None:
    tensors = {
        name: storage.keep(weights.load(f"{prefix}.{name}", *tensor.shape))
        for name, tensor in module.state_dict().items()
    }
    module.requires_grad_(False).eval().load_state_dict(tensors, assign=True)
