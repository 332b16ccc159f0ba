"""Tiny random LoRA adapters, with peft as their oracle."""

import copy
import warnings

import peft
import torch

from kvrelay.options import ClusterOptions
from kvrelay.weights.peft import AdapterSource


class TinyAdapter:
    def __init__(self, base, folder, seed=0, **config):
        torch.manual_seed(seed)
        config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
        self.model = peft.get_peft_model(copy.deepcopy(base.model), peft.LoraConfig(**config))
        for name, parameter in self.model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(std=0.1)
        with warnings.catch_warnings(action="ignore"):
            self.model.save_pretrained(folder)
        self.folder, self._greedy = folder, {}

    @property
    def adapter(self):
        """It is as a gateway would name it, with the parent folder for --lora-dir."""
        source = AdapterSource(ClusterOptions(lora_dir=str(self.folder.parent)))
        return source.identify(self.folder.name, self.folder.name)

    def greedy(self, tokens, count):
        if (key := (tuple(tokens), count)) not in self._greedy:
            ids = torch.tensor([tokens])
            out = self.model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
            )
            self._greedy[key] = out[0, len(tokens) :].tolist()
        return self._greedy[key]
