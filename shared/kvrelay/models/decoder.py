"""The decoder of Llama, Mistral, Qwen2 and Qwen3, over a ragged batch and a paged KV pool."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.models.config import ModelConfig
from kvrelay.models.matmul import multiply, pack
from kvrelay.models.rope import cos_sin_table
from kvrelay.models.weights import Weights
from kvrelay_kernels import Kernels
from kvrelay_kernels.batch import RaggedBatch


class Linear:
    """Projections of one input, given as {name: output width}, fused into one matrix."""

    def __init__(self, weights: Weights, inputs: int, outputs: dict[str, int], bias: bool) -> None:
        parts = outputs.items()
        matrices = [weights.load(f"{name}.weight", n, inputs) for name, n in parts]
        self._packed = pack(torch.cat(matrices))
        self.bias = None
        if bias:
            self.bias = torch.cat([weights.load(f"{name}.bias", n) for name, n in parts])

    @property
    def weight(self) -> Tensor:
        return self._packed.to_dense()

    def __call__(self, x: Tensor) -> Tensor:
        return multiply(x, self._packed, self.bias)


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, wide, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        q_width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
        qkv = {"q": q_width, "k": kv_width, "v": kv_width}

        self.window = config.windows[index]
        self.attention_norm = weights.load(f"{prefix}.input_layernorm.weight", hidden)
        self.qkv = Linear(
            weights, hidden, {f"{attention}.{x}_proj": n for x, n in qkv.items()}, config.qkv_bias
        )
        self.qk_norm = None
        if config.qk_norm:
            norms = [weights.load(f"{attention}.{x}_norm.weight", head_dim) for x in "qk"]
            self.qk_norm = torch.stack(norms)
        self.output = Linear(weights, q_width, {f"{attention}.o_proj": hidden}, config.output_bias)
        self.mlp_norm = weights.load(f"{prefix}.post_attention_layernorm.weight", hidden)
        self.gate_up = Linear(
            weights, hidden, {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide}, config.mlp_bias
        )
        self.down = Linear(weights, wide, {f"{mlp}.down_proj": hidden}, config.mlp_bias)


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.kernels = kernels
        vocabulary = config.vocab_size, config.hidden_size
        self.embedding = weights.load("model.embed_tokens.weight", *vocabulary)
        self.layers = [Layer(config, weights, index) for index in range(config.num_layers)]
        self.final_norm = weights.load("model.norm.weight", config.hidden_size)
        self.head = self.embedding
        if "lm_head.weight" in weights or not config.tied_embeddings:
            head = weights.load("lm_head.weight", *vocabulary)
            if not torch.equal(head, self.embedding):  # tied checkpoints may store both
                self.head = head
        table = cos_sin_table(config.rope, config.head_dim, config.context_length)
        self.cos_sin = table.to(self.embedding.device)
        self.layers_run = 0  # read by another thread, to tell a long step from a hung one

    @cached_property
    def _packed_head(self) -> Tensor:
        """Made on first use, since prefill has none for it and on CPU it is a copy."""
        return pack(self.head)

    def forward(self, batch: RaggedBatch, pool: Tensor, *, kv_only: bool) -> Tensor:
        """Stores the batch's KV in the pool and returns its final hidden states.

        With `kv_only` it stops once the last layer's KV is stored, and returns no rows.
        """
        ops, eps = self.kernels, self.config.norm_eps
        x, residual = F.embedding(batch.tokens, self.embedding), None
        for layer, kv in zip(self.layers, pool, strict=True):
            self.layers_run += 1
            x, residual = ops.add_rms_norm(x, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).unflatten(1, (-1, self.config.head_dim))
            queries = ops.rope_and_store(qkv, kv, batch, self.cos_sin, layer.qk_norm, eps)
            if kv_only and layer is self.layers[-1]:
                return x[:0]
            x = layer.output(ops.paged_attention(queries, kv, batch, layer.window).flatten(1))
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = layer.down(ops.silu_and_multiply(layer.gate_up(x)))
        return ops.add_rms_norm(x, residual, self.final_norm, eps)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return multiply(hidden, self._packed_head).float()
