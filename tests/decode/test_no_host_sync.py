"""Overlap scheduling only pays if a launch never waits for the device.

Tensors on torch's meta device have no data, so any read from them, or any mix with a host tensor,
raises. That is checked here with no GPU.
"""

from pathlib import Path

import torch
from triton.runtime.jit import KernelInterface

from kvrelay.engine.runner import ModelRunner
from kvrelay.models.registry import read_model_info
from kvrelay.protocol.messages import Capacity, Fingerprint, Generate, Sampling, Updates
from kvrelay_decode.engine import DecodeEngine
from kvrelay_kernels import load_kernels
from tests.support.engines import load_model
from tests.support.models import prompt


class MetaWeights(frozenset):
    def load(self, name, *shape):
        return torch.empty(shape, device="meta", dtype=torch.bfloat16)


class ZeroCopy:
    def __init__(self, *tensors):
        self.wait = lambda: [torch.zeros_like(each, device="cpu").tolist() for each in tensors]


class Recorder(list):
    def send(self, peer, message):
        self.append(message)


def check_launch(*arguments, **constants):
    for tensor in filter(torch.is_tensor, arguments):
        assert tensor.is_meta, "a kernel was given a host tensor"
        assert tensor.is_contiguous(), "the kernels compute their own strides"


def test_launching_a_step_reads_nothing_back(tiny, monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: check_launch)
    for module in ("sampler", "logprobs"):
        monkeypatch.setattr(f"kvrelay_decode.sampling.{module}.AsyncHostCopy", ZeroCopy)
    model = load_model(
        read_model_info(Path(tiny("llama3").folder)), MetaWeights(), load_kernels("triton")
    )
    runner = ModelRunner(model, Fingerprint("", "", 16), Capacity(256, 8, 1024, 0), kv_only=False)
    runner.warm_up()
    runner.capture_graphs(lambda forward: forward)
    engine = DecodeEngine(runner, sent := Recorder(), 30)
    engine.overlap_scheduling = True

    settings = [
        {},
        {"temperature": 1, "top_p": 0.5, "top_k": 9, "top_logprobs": 3},
        {"repetition_penalty": 2, "presence_penalty": 1, "logit_bias": {4: 1.0}},
        {"min_tokens": 2, "stop_tokens": frozenset([5]), "top_logprobs": 0},
    ]
    for id, fields in enumerate(settings):
        sampling = Sampling(max_tokens=4, **fields)
        request = Generate(id, b"", prompt(300, id), 300, sampling, score_from=id % 2 or None)
        engine.handle(b"gateway", request)
    while engine.step(0):
        pass
    updates = [each for message in sent if isinstance(message, Updates) for each in message.updates]
    assert sorted(each.id for each in updates if each.finish_reason) == [0, 1, 2, 3]
