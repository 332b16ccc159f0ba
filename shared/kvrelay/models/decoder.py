"""The decoder of every family, over a ragged batch and a paged KV pool."""

import logging
from functools import partial

import torch
from torch import Tensor

from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig, Multipliers
from kvrelay.models.experts import Experts
from kvrelay.models.formats import Projection
from kvrelay.models.linear import Linear as Linear
from kvrelay.models.linear import QuantizedLinear, count_bytes, hold, load_linear
from kvrelay.models.loader import Loader
from kvrelay.models.rope import cos_sin_table
from kvrelay.models.shard import WHOLE, Shard
from kvrelay.models.storage import PLAIN, Storage
from kvrelay.models.weights import Weights, load_matrix
from kvrelay_kernels import Kernels, complete, twins
from kvrelay_kernels.batch import RaggedBatch
from kvrelay_kernels.matrix import STEP_INPUTS, Matrix

logger = logging.getLogger(__name__)

# Rows of a step, and the values that stand in for their tokens' embeddings.
Embeddings = tuple[Tensor, Tensor]
HEAD = "lm_head.weight"


class Layer:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        index: int,
        shard: Shard = WHOLE,
        storage: Storage = PLAIN,
        kernels: Kernels = twins,
    ) -> None:
        prefix = f"{config.prefix}.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, head_dim = config.hidden_size, config.head_dim
        q_width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
        qkv = {"q": q_width, "k": kv_width, "v": kv_width}
        kv_part, q_part = (
            slice(heads.start * head_dim, heads.stop * head_dim)
            for heads in (shard.kv_heads(config), shard.heads(config))
        )
        loader, keep = Loader(config, weights, storage), storage.keep
        linear = partial(load_linear, loader, kernels)
        mixture = config.mixture if config.mixture and index in config.mixture.layers else None
        wide = mixture.width if mixture else config.intermediate_size
        wide_part = shard.part(wide, STEP_INPUTS if loader.scheme else 1)
        if loader.scheme and wide <= STEP_INPUTS * (shard.size - 1):
            raise StartupError(
                f"--tensor-parallel-size {shard.size} is too many for quantized MLPs of width "
                f"{wide}, which are cut only at multiples of {STEP_INPUTS}"
            )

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
        self.experts = None
        if mixture:
            self.experts = Experts(loader, prefix, mixture, hidden, wide_part, kernels)
            return
        self.gate_up = linear(
            hidden,
            {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide},
            config.mlp_bias,
            rows=[wide_part, wide_part],
        )
        self.down = linear(wide, {f"{mlp}.down_proj": hidden}, config.mlp_bias, columns=wide_part)

    @property
    def matrices(self) -> list[Matrix]:
        """Those that the project's own GEMM multiplies by."""
        dense = [each.matrix for each in vars(self).values() if isinstance(each, QuantizedLinear)]
        return dense + ([self.experts.gate_up, self.experts.down] if self.experts else [])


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
        self.kernels = kernels = complete(kernels)
        self.shard = shard
        keep, vocabulary = storage.keep, (config.vocab_size, config.hidden_size)
        words = (slice(0 if shard.rank else None),)
        embedding, self.dtype = load_matrix(
            weights, f"{config.prefix}.embed_tokens.weight", *vocabulary, part=words
        )
        self.device = embedding.device
        self._embedding = self._head = hold(embedding, self.dtype, kernels, storage)
        loader, rows = Loader(config, weights, storage), slice(0, len(embedding))
        del embedding  # it may have been swapped for a shared copy
        self.layers = [
            Layer(config, weights, index, shard, storage, kernels)
            for index in range(config.num_layers)
        ]
        self.final_norm = keep(weights.load(f"{config.prefix}.norm.weight", config.hidden_size))
        if loader.has(HEAD) or not config.tied_embeddings:
            head = loader.plain(Projection(HEAD, vocabulary, rows, slice(0, config.hidden_size)))
            # A tied checkpoint may store both.
            if not (config.tied_embeddings and torch.equal(head, self.embedding)):
                self._head = hold(head, self.dtype, kernels, storage)
        table = cos_sin_table(config.rope, config.head_dim, config.context_length)
        self.cos_sin = table.to(self.device)
        self.layers_run = 0  # read by another thread, to tell a long step from a hung one

        # The residual stream is kept divided by its multiplier, so that blocks need not apply it.
        # Only norms read the stream, and they give the same values if their epsilon follows.
        scale = config.multipliers or Multipliers()
        self._eps = config.norm_eps / scale.residual**2
        self._embedding_scale = scale.embedding / scale.residual
        self._query_scale, self._logit_scale = scale.queries, scale.logits
        if storage.packed_scales and not shard.rank:
            _report_packing([matrix for layer in self.layers for matrix in layer.matrices])

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that this rank holds."""
        own = self._embedding, self.final_norm, self._head is not self._embedding and self._head
        return count_bytes(*own, *(each for layer in self.layers for each in vars(layer).values()))

    @property
    def embedding(self) -> Tensor:
        """`[vocabulary, hidden]`. It is a new copy if the back end has a layout of its own."""
        return self._embedding.weights()[0].to(self.dtype)

    @property
    def head(self) -> Tensor:
        """The output head, in the form of `embedding`."""
        return self._head.weights()[0].to(self.dtype)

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
        ops, eps, all_reduce = self.kernels, self._eps, self.shard.all_reduce
        x, residual = all_reduce(self._embed(batch.tokens, embeddings)), None
        by_head = len(x), -1, self.config.head_dim
        for layer, kv in zip(self.layers, pool, strict=True):
            self.layers_run += 1
            x, residual = ops.add_rms_norm(x, residual, layer.attention_norm, eps)
            qkv = layer.qkv(x).view(*by_head)
            queries = ops.rope_and_store(qkv, kv, batch, self.cos_sin, layer.qk_norm, eps)
            if kv_only and layer is self.layers[-1]:
                return x[:0]
            if self._query_scale != 1:
                queries *= self._query_scale
            x = layer.output(ops.paged_attention(queries, kv, batch, layer.window).flatten(1))
            x, residual = ops.add_rms_norm(all_reduce(x), residual, layer.mlp_norm, eps)
            if layer.experts:
                x = all_reduce(layer.experts(x, batch.slots))
            else:
                x = all_reduce(layer.down(ops.silu_and_multiply(layer.gate_up(x))))
        return ops.add_rms_norm(x, residual, self.final_norm, eps)[0]

    def _embed(self, tokens: Tensor, embeddings: Embeddings | None) -> Tensor:
        if self.shard.rank:
            return tokens.new_zeros(len(tokens), self.config.hidden_size, dtype=self.dtype)
        x = self.kernels.embed(tokens, self._embedding, self.dtype)
        x = x.index_copy_(0, *embeddings) if embeddings else x
        return x if self._embedding_scale == 1 else x.mul_(self._embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.linear(hidden, self._head).float()
        return logits if self._logit_scale == 1 else logits.mul_(self._logit_scale)


def _report_packing(matrices: list[Matrix]) -> None:
    layouts = [matrix.scale_layout for matrix in matrices if matrix.format == "mxfp4"]
    if layouts:
        logger.info(
            "packed the scales of %d of %d matrices", layouts.count("offsets"), len(layouts)
        )
    else:
        logger.warning("--packed-scales has no effect, since no weights are mxfp4")
