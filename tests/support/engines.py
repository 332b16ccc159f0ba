"""A prefill and a decode engine in this process, joined by a network that the test controls."""

import itertools
from collections import defaultdict, deque
from concurrent.futures import wait
from pathlib import Path

import torch
from msgspec.structs import replace

from kvrelay.config.worker import WorkerSpec
from kvrelay.engine.runner import ModelRunner
from kvrelay.kvcache.windows import NULL_PAGE
from kvrelay.layers.moe import Moe
from kvrelay.models.registry import build_model, read_model_info
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions
from kvrelay.protocol.messages import Generate, Sampling, Updates, decode, encode
from kvrelay.weights.loader import PLAIN, Loader
from kvrelay.weights.shard import WHOLE
from kvrelay.worker.startup import start_runner
from kvrelay_cli.launcher.models import prepare_draft
from kvrelay_decode.dependencies import load_dependencies
from kvrelay_decode.engine import DecodeEngine
from kvrelay_kernels import reference
from kvrelay_prefill.engine import PrefillEngine

TIMEOUT = 30.0
GATEWAY = "gateway"


def make_spec(folder, role="decode", mtp=False, lora_dir=None, **options):
    defaults = {"device": "cpu", "max_total_tokens": 2048, "local_prefill_tokens": 0}
    options = EngineOptions(**defaults | options)
    model = read_model_info(Path(folder))
    model = model.with_mtp(options.page_size) if mtp else model
    return WorkerSpec(
        role=role,
        folder=folder,
        model=model,
        options=options,
        cluster=ClusterOptions(lora_dir=lora_dir),
    )


def make_runner(folder, role="decode", **options) -> ModelRunner:
    runner = start_runner(make_spec(folder, role, **options))
    runner.pool.fill_(float("nan"))  # so that reading KV that was never written shows
    for pool in runner.pools[1:]:
        pool[:, :, NULL_PAGE + 1 :] = float("nan")
    return runner


def load_model(config, weights, kernels=reference, shard=WHOLE, storage=PLAIN):
    return build_model(Loader(config, weights, storage, kernels, shard))


def matrices(layer):
    """Those that the project's own GEMM multiplies by: all that are quantized, or an expert's."""
    dense, mlp = [layer.attention.qkv, layer.attention.output], [layer.mlp.gate_up, layer.mlp.down]
    experts, dense = (mlp, dense) if isinstance(layer.mlp, Moe) else ([], dense + mlp)
    return [each.matrix for each in dense if each.matrix.format != "plain"] + experts


def qkv_weight(model, layer):
    return model.layers[layer].attention.qkv.matrix.weights()[0]


class _Link:
    def __init__(self, pair, name):
        self.pair, self.name = pair, name

    def send(self, peer, message, data=None):
        self.pair.sent.append((self.name, message))
        self.pair.wire.append((self.name, peer, decode(memoryview(encode(message))), data))

    def send_pages(self, peer, message, data):
        self.send(peer, message, data.flatten().view(torch.uint8))


class Pair:
    def __init__(
        self, folder, overlap_scheduling=False, prefill_options=None, decode=None, **options
    ):
        """`decode` is the decode worker's own options, and gives it its toolkit."""
        options["mtp"] = (decode or {}).get("speculative") == "mtp"
        self.wire = deque()
        self.sent = []
        self.held = []
        self.holds = lambda sender, message: False
        self.now = 0.0
        self.updates = defaultdict(list)
        self._ids = itertools.count()
        prefill_runner = make_runner(folder, "prefill", **options | (prefill_options or {}))
        self.prefill = PrefillEngine(prefill_runner, _Link(self, "prefill"), TIMEOUT)
        runner, self.toolkit = make_runner(folder, **options), None
        if decode is not None:
            spec, decode = make_spec(folder, **options), DecodeOptions(**decode)
            draft = prepare_draft(decode, spec.model, with_weights=True)
            self.toolkit = load_dependencies(replace(spec, decode=decode, draft=draft), runner)
        self.decode = DecodeEngine(runner, _Link(self, "decode"), TIMEOUT, self.toolkit)
        self.decode.overlap_scheduling = overlap_scheduling

    def submit(
        self,
        tokens,
        count,
        *,
        hand_off=False,
        output=(),
        score_from=None,
        holder=None,
        adapter=None,
        pooling=None,
        **sampling,
    ):
        request = Generate(
            next(self._ids),
            adapter.digest.encode() if adapter else b"root",
            [*tokens, *output],
            len(tokens),
            Sampling(max_tokens=count, **sampling),
            "prefill" if hand_off else None,
            score_from,
            holder,
            adapter=adapter,
            pooling=pooling,
        )
        self.decode.handle(GATEWAY, request)
        return request.id

    def deliver(self):
        while self.wire:
            sender, peer, message, data = parcel = self.wire.popleft()
            if self.holds(sender, message):
                self.held.append(parcel)
            elif peer != GATEWAY:
                getattr(self, peer).handle(sender, message, data)
            elif isinstance(message, Updates):
                for update in message.updates:
                    self.updates[update.id].append(update)

    def release(self):
        self.holds = lambda sender, message: False
        self.wire.extendleft(reversed(self.held))
        self.held.clear()

    def turn(self):
        """Each engine steps once. Returns whether anything is left to do."""
        is_busy = False
        wait(self.decode.compiling.values())
        for engine in (self.decode, self.prefill):
            is_busy |= bool(self.wire)
            wait(engine.adapters.reads.values())
            self.deliver()
            known = set(engine.adapters.reads.values())
            is_busy |= engine.step(self.now)
            is_busy |= not known.issuperset(engine.adapters.reads.values())
        return is_busy or bool(self.wire)

    def settle(self):
        for _ in range(10_000):
            if not self.turn():
                return
        raise AssertionError("the engines never came to rest")

    def generate(self, tokens, count, **settings):
        id = self.submit(tokens, count, **settings)
        self.settle()
        return id

    def tokens(self, id):
        return [token for update in self.updates[id] for token in update.tokens]

    def report(self, id):
        return self.updates[id][0].prompt

    def messages(self, kind, sender=None):
        return [m for name, m in self.sent if isinstance(m, kind) and sender in (None, name)]

    def assert_at_rest(self):
        for engine in (self.decode, self.prefill):
            assert engine.is_idle
            assert engine.cache.counts().pinned == 0
            assert not (engine.sparse and engine.sparse.num_pinned)
