"""The decoder of Llama, Mistral, Qwen2 and Qwen3, over a ragged batch and a paged KV pool."""

from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.models.config import ModelConfig
from kvrelay.models.matmul import multiply, pack
from kvrelay.models.rope import cos_sin_table
from kvrelay.models.shard import WHOLE, Shard
from kvrelay.models.storage import PLAIN, Storage
from kvrelay.models.weights import Weights, load_part
from kvrelay_kernels import Kernels
from kvrelay_kernels.batch import RaggedBatch

# Rows of a step, and the values that stand in for their tokens' embeddings.
Embeddings = tuple[Tensor, Tensor]


class Linear:
    """Projections of one input, given as {name: output width}, fused into one matrix.

    A rank has either some `rows` of each projection, or some `columns` of the input.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: dict[str, int],
        bias: bool,
        *,
        rows: list[slice] | None = None,
        columns: slice | None = None,
        storage: Storage = PLAIN,
    ) -> None:
        def load(kind: str, *shape: int) -> Tensor:
            tensors = []
            for index, (name, n) in enumerate(outputs.items()):
                part = (rows[index] if rows else slice(None), columns or slice(None))
                tensors.append(
                    load_part(weights, f"{name}.{kind}", n, *shape, part=part[: 1 + len(shape)])
                )
            return torch.cat(tensors)

        self._packed = pack(storage.keep(load("weight", inputs)))
        # The ranks' outputs are summed, so only one of them adds the bias.
        self.bias = storage.keep(load("bias")) if bias and not (columns and columns.start) else None

    @property
    def weight(self) -> Tensor:
        return self._packed.to_dense()

    def __call__(self, x: Tensor) -> Tensor:
        return multiply(x, self._packed, self.bias)


class Layer:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        index: int,
        shard: Shard = WHOLE,
        storage: Storage = PLAIN,
    ) -> None:
        prefix = f"{config.prefix}.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, wide, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        q_width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
        qkv = {"q": q_width, "k": kv_width, "v": kv_width}
        kv_part, q_part = (
            slice(heads.start * head_dim, heads.stop * head_dim)
            for heads in (shard.kv_heads(config), shard.heads(config))
        )
        wide_part = shard.part(wide)
        linear, keep = partial(Linear, weights, storage=storage), storage.keep

        self.window = config.windows[index]
        self.attention_norm = keep(weights.load(f"{prefix}.input_layernorm.weight", hidden))
        self.qkv = linear(
            hidden,
            {f"{attention}.{x}_proj": n for x, n in qkv.items()},
            config.qkv_bias,
            rows=[q_part, kv_part, kv_part],
        )
        self.qk_norm = None
        if config.qk_norm:
            norms = [weights.load(f"{attention}.{x}_norm.weight", head_dim) for x in "qk"]
            self.qk_norm = keep(torch.stack(norms))
        self.output = linear(
            q_width, {f"{attention}.o_proj": hidden}, config.output_bias, columns=q_part
        )
        self.mlp_norm = keep(weights.load(f"{prefix}.post_attention_layernorm.weight", hidden))
        self.gate_up = linear(
            hidden,
            {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide},
            config.mlp_bias,
            rows=[wide_part, wide_part],
        )
        self.down = linear(wide, {f"{mlp}.down_proj": hidden}, config.mlp_bias, columns=wide_part)


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        shard: Shard = WHOLE,
        storage: Storage = PLAIN,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.shard = shard
        keep, vocabulary = storage.keep, (config.vocab_size, config.hidden_size)
        words = (slice(0 if shard.rank else None),)
        embedding = load_part(
            weights, f"{config.prefix}.embed_tokens.weight", *vocabulary, part=words
        )
        self.embedding = keep(embedding)
        self.layers = [
            Layer(config, weights, index, shard, storage) for index in range(config.num_layers)
        ]
        self.final_norm = keep(weights.load(f"{config.prefix}.norm.weight", config.hidden_size))
        self.head = self.embedding
        if "lm_head.weight" in weights or not config.tied_embeddings:
            head = load_part(weights, "lm_head.weight", *vocabulary, part=words)
            if not torch.equal(head, self.embedding):  # tied checkpoints may store both
                self.head = keep(head)
        table = cos_sin_table(config.rope, config.head_dim, config.context_length)
        self.cos_sin = table.to(self.embedding.device)
        self.layers_run = 0  # read by another thread, to tell a long step from a hung one

    @cached_property
    def _packed_head(self) -> Tensor:
        """Made on first use, since prefill has none for it and on CPU it is a copy."""
        return pack(self.head)

    def forward(
        self,
        batch: RaggedBatch,
        pool: Tensor,
        *,
        kv_only: bool,
        embeddings: Embeddings | None = None,
    ) -> Tensor:
        """Stores the batch's KV in the pool and returns its final hidden states.

        With `kv_only` it stops once the last layer's KV is stored, and returns no rows.
        """
        ops, eps, all_reduce = self.kernels, self.config.norm_eps, self.shard.all_reduce
        x, residual = all_reduce(self._embed(batch.tokens, embeddings)), None
        for layer, kv in zip(self.layers, pool, strict=True):
            self.layers_run += 1
            x, residual = ops.add_rms_norm(x, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).unflatten(1, (-1, self.config.head_dim))
            queries = ops.rope_and_store(qkv, kv, batch, self.cos_sin, layer.qk_norm, eps)
            if kv_only and layer is self.layers[-1]:
                return x[:0]
            x = layer.output(ops.paged_attention(queries, kv, batch, layer.window).flatten(1))
            x, residual = ops.add_rms_norm(all_reduce(x), residual, layer.mlp_norm, eps)
            x = all_reduce(layer.down(ops.silu_and_multiply(layer.gate_up(x))))
        return ops.add_rms_norm(x, residual, self.final_norm, eps)[0]

    def _embed(self, tokens: Tensor, embeddings: Embeddings | None) -> Tensor:
        if self.shard.rank:
            return self.embedding.new_zeros(len(tokens), self.config.hidden_size)
        x = F.embedding(tokens, self.embedding)
        return x.index_copy_(0, *embeddings) if embeddings else x

    def logits(self, hidden: Tensor) -> Tensor:
        return multiply(hidden, self._packed_head).float()
