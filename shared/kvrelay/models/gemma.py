"""Gemma 3, and what Gemma 4 shares with it. Most layers slide, with rotary angles of their own.

Both scale the embeddings, norm the output of each block, use GELU, and may cap the logits.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from kvrelay.config.model import Rope
from kvrelay.config.quantization import require
from kvrelay.errors import StartupError
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.mlp import Mlp
from kvrelay.layers.rotary import cos_sin_table
from kvrelay.layers.sandwich import SandwichLayer
from kvrelay.models.base import CausalLM, ForwardBatch
from kvrelay.models.describing import read_rope, windows_by_type

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


class GemmaSettings(Struct):
    attention_bias: bool
    final_logit_softcapping: float | None


G = TypeVar("G", bound=GemmaSettings)


class Gemma(CausalLM[G]):
    @classmethod
    def describe_activation(cls, hf: Any) -> None:
        require("activation", hf.hidden_activation, ("gelu_pytorch_tanh",))
        if hf.use_bidirectional_attention in (True, "all"):
            raise StartupError(
                "use_bidirectional_attention makes an encoder, which is not supported"
            )

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return windows_by_type(hf)

    @classmethod
    def describe_ropes(cls, hf: Any) -> list[Rope]:
        kinds = "full_attention", "sliding_attention"
        return [read_rope(hf.rope_parameters[each], hf.max_position_embeddings) for each in kinds]

    @cached_property
    def _sliding_cos_sin(self) -> Tensor:
        config = self.config
        assert config.sliding_rope is not None
        head_dim = config.cache_groups[-1].head_dim
        return cos_sin_table(config.sliding_rope, head_dim, config.context_length).to(self.device)

    def cos_sin_of(self, index: int) -> Tensor:
        return self._sliding_cos_sin if self.config.window(index) else self.cos_sin

    def rounded(self, scale: float) -> float:
        """transformers holds an embedding's scale in the model's dtype."""
        import torch

        return torch.tensor(scale, dtype=self.dtype, device="cpu").item()

    @cached_property
    def _embedding_scale(self) -> float:
        return self.rounded(self.config.hidden_size**0.5)

    def embed(self, batch: ForwardBatch) -> Tensor:
        return super().embed(batch).mul_(self._embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.settings.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Gemma3Settings(GemmaSettings):
    query_pre_attn_scalar: float


class Gemma3Attention(Attention):
    def load_norms(self, loader: Loader, prefix: str) -> Tensor:
        return super().load_norms(loader, prefix) + 1


class Gemma3ForCausalLM(Gemma[Gemma3Settings]):
    """Its norms multiply by one more than their weights."""

    Settings = Gemma3Settings
    norm_offset = 1.0

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        from kvrelay_kernels.options import GELU

        attention = Gemma3Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin_of(index),
            window=self.config.window(index),
            qkv_bias=self.settings.attention_bias,
            output_bias=self.settings.attention_bias,
            qk_norm=True,
            scale=self.settings.query_pre_attn_scalar**-0.5,
        )
        mlp = Mlp(loader, f"{prefix}.mlp", activation=GELU)
        return SandwichLayer(loader, prefix, attention, mlp, self.norm_offset)
