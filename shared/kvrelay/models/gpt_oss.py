"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from kvrelay.config.model import MoeConfig
from kvrelay.layers.attention import Attention
from kvrelay.layers.decoder import DecoderLayer
from kvrelay.layers.moe import ExpertNames, Moe
from kvrelay.models.base import CausalLM
from kvrelay.models.describing import windows_by_type

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.weights.loader import Loader


_APART = (f"experts.{each}.weight" for each in ("gate", "up", "down"))
NAMINGS = (ExpertNames("mlp", "router.weight", *_APART),)


class GptOssSettings(Struct):
    attention_bias: bool
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702


class BiasedMoe(Moe):
    def __init__(
        self, loader: Loader, prefix: str, moe: MoeConfig, settings: GptOssSettings
    ) -> None:
        import torch

        from kvrelay_kernels.options import Activation, ExpertOptions

        experts, hidden = f"{prefix}.mlp.experts", loader.config.hidden_size
        _separate_experts(loader, experts)
        super().__init__(loader, prefix, moe, NAMINGS)
        self.router_bias = loader.vector(f"{prefix}.mlp.router.bias", moe.experts)
        paired = loader.weights.load(f"{experts}.gate_up_proj_bias", moe.experts, 2 * moe.width)
        part = loader.mlp_part(moe.width)
        down_bias = loader.weights.load(f"{experts}.down_proj_bias", moe.experts, hidden)
        self.options = ExpertOptions(
            activation=Activation(settings.swiglu_alpha, limit=settings.swiglu_limit, shift=1.0),
            gate_up_bias=torch.cat([paired[:, half::2][:, part] for half in (0, 1)], dim=1),
            down_bias=None if loader.shard.rank else down_bias,  # the ranks' outputs are summed
        )

    def route(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.router, self.router_bias)


def _separate_experts(loader: Loader, experts: str) -> None:
    """In the checkpoint, gate and up take turns by row, and plain matrices are transposed."""

    def separate(name: str, source: str, rows: slice) -> None:
        name, source = f"{experts}.{name}.weight", f"{experts}.{source}"
        loader.add_view(name, source, lambda each: each.mT[:, rows])
        loader.add_view(f"{name}_packed", f"{source}_blocks", lambda each: each.flatten(2)[:, rows])
        loader.add_view(f"{name}_scale", f"{source}_scales", lambda each: each[:, rows])

    separate("gate", "gate_up_proj", slice(0, None, 2))
    separate("up", "gate_up_proj", slice(1, None, 2))
    separate("down", "down_proj", slice(None))


class GptOssForCausalLM(CausalLM[GptOssSettings]):
    Settings = GptOssSettings

    @classmethod
    def describe_windows(cls, hf: Any) -> list[int | None]:
        return windows_by_type(hf)

    @classmethod
    def describe_moe(cls, hf: Any) -> MoeConfig:
        return MoeConfig(
            experts=hf.num_local_experts,
            top_k=hf.num_experts_per_tok,
            width=hf.intermediate_size,
            normalize=True,
            layers=tuple(range(hf.num_hidden_layers)),
        )

    def load_layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        config, bias = self.config, self.settings.attention_bias
        assert config.moe is not None
        sinks = loader.float32(f"{prefix}.self_attn.sinks", config.num_heads)
        attention = Attention(
            loader,
            f"{prefix}.self_attn",
            self.cos_sin,
            window=config.window(index),
            qkv_bias=bias,
            output_bias=bias,
            sinks=sinks[loader.shard.heads(config)].clone(),
        )
        experts = BiasedMoe(loader, prefix, config.moe, self.settings)
        return DecoderLayer(loader, prefix, attention, experts)
