"""Tiny checkpoints with an MTP layer, and that layer in plain torch."""

import copy

import torch
from transformers.modeling_layers import MtpModel

from kvrelay.layers.mtp import MtpNames

QWEN = MtpNames(
    "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"
)


class QwenMtp(torch.nn.Module):
    """transformers loads no MTP layer for Qwen, so this is built from the model's own modules."""

    def __init__(self, decoder):
        super().__init__()
        size = decoder.config.hidden_size
        self.enorm, self.hnorm, self.post_norm = (copy.deepcopy(decoder.norm) for _ in range(3))
        self.eh_proj = torch.nn.Linear(2 * size, size, bias=False)
        self.mtp_block = copy.deepcopy([x for x in decoder.layers if hasattr(x, "self_attn")][-1])

    def forward(self, embedded, previous, angles, mask, positions, cache):
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(previous)], dim=-1))
        return self.post_norm(self.mtp_block(x, position_embeddings=angles, attention_mask=mask))


class WithMtp:
    def __init__(self, tiny, folder):
        self.greedy, self._model = tiny.greedy, tiny.model
        config = tiny.model.config
        self._is_qwen = config.model_type.startswith("qwen")
        torch.manual_seed(0)
        self._layer = (
            QwenMtp(tiny.model.model) if self._is_qwen else MtpModel(tiny.model, 1).layers[0]
        )
        for name, tensor in self._layer.state_dict().items():
            tensor.normal_(mean=float("norm" in name), std=0.15)
        names = (
            QWEN if self._is_qwen else MtpNames.in_layer(f"model.layers.{config.num_hidden_layers}")
        )
        stored = dict(
            zip(("enorm", "hnorm", "eh_proj", "mtp_block", "post_norm"), names, strict=True)
        )
        tensors = {
            f"{stored[module]}.{rest}": tensor.clone()
            for name, tensor in self._layer.eval().state_dict().items()
            for module, rest in [name.split(".", 1)]
        }
        self.folder = tiny.edited(folder, lambda all_tensors: all_tensors.update(tensors))

    @torch.inference_mode()
    def draft_logits(self, tokens, guesses):
        """Returns a row for the token after `tokens`, and one after each guess but the last."""
        decoder = self._model.model
        previous, rows = decoder(torch.tensor([tokens[:-1]])).last_hidden_state, []
        for depth in range(len(guesses)):
            embedded = decoder.embed_tokens(torch.tensor([tokens[1:] + guesses[:depth]]))
            count = embedded.shape[1]
            positions = torch.arange(1, count + 1)[None]
            has_axes = self._model.config.model_type.startswith("qwen3_5")
            angles = decoder.rotary_emb(
                embedded, positions.expand(3, 1, -1) if has_axes else positions
            )
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            last = self._layer(embedded, previous, angles, mask, positions, None)[:, -1:]
            rows.append(self._model.lm_head(last)[0, 0])
            previous = torch.cat([previous, last], dim=1)
        return torch.stack(rows)
