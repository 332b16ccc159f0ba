"""The launcher's memory plan, for cards that are only described."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
import torch
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions, GatewayOptions
from kvrelay.worker.memory import CUDA_OVERHEAD_BYTES, GIB, Loaded, plan_gpu
from kvrelay_cli.commands.serve import serve
from kvrelay_cli.launcher import gpu_assignment, memory_check, models
from tests.support.engines import make_runner, make_spec

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}
WEIGHTS = 2 * 8_029_995_008  # its matrices, in 16 bits
PLAN_WITHOUT_A_DRIVER = """
import sys, msgspec
from kvrelay.config.worker import WorkerSpec
from kvrelay_cli.commands import serve
from kvrelay_cli.launcher import gpu_assignment, memory_check
gpu_assignment.DRIVER_LIBRARY = "libabsent.so.1"
(device,) = memory_check.plan_memory(msgspec.json.decode(sys.argv[1], type=WorkerSpec))
print(device.name, "torch" in sys.modules)
"""


@pytest.fixture
def big(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    spec = make_spec(str(tmp_path))
    return replace(spec, options=EngineOptions(page_size=64))


@pytest.fixture
def install_cards(monkeypatch):
    def install(*gib):
        cards = [SimpleNamespace(name="Card", total_memory=int(each * GIB)) for each in gib]
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(gpu_assignment, "has_nvidia_driver", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)

    return install


def with_options(spec, **options):
    return replace(spec, options=replace(spec.options, **options))


def seated(spec, role):
    return replace(spec, role=role, gpu_share=gpu_assignment.gpu_share(spec.cluster, role))


def used(plans):
    return plans[0].weight_bytes + sum(plan.fixed_bytes + plan.pool_bytes for plan in plans)


@pytest.mark.parametrize(
    ("gib", "limits", "tokens"),
    [(22.0, (512, 64), 14_000), (23.6, (512, 64), 24_000), (79.2, (2048, 256), 330_000)],
)
def test_an_8b_model_starts_with_the_defaults(big, install_cards, gib, limits, tokens):
    install_cards(gib)
    (device,) = memory_check.plan_memory(big)
    prefill, decode = device.workers.values()
    assert prefill.limits == decode.limits == limits
    assert decode.pool_tokens > tokens
    assert used([prefill, decode]) == pytest.approx(0.9 * gib * GIB - 2**23, abs=2**23)
    logits = (limits[1] + 128) * 128256 * 4 * 6
    assert decode.fixed_bytes - prefill.fixed_bytes == logits

    loaded = Loaded(WEIGHTS, own_bytes=24 * 2**20, free_bytes=0)
    assert plan_gpu(seated(big, "decode"), device.total_bytes, loaded) == decode


def test_given_limits_stand_and_quantized_weights_get_a_scratch(big, install_cards):
    install_cards(22)
    spec = with_options(big, max_step_tokens=256, max_running_requests=8)
    plain, quantized = (
        memory_check.plan_memory(with_options(spec, quantization=kind))[0].workers["decode-0"]
        for kind in (None, "int4")
    )
    assert plain.limits == quantized.limits == (256, 8)
    assert quantized.fixed_bytes - plain.fixed_bytes == 256 * 2**20


def test_each_card_has_its_own_plan_and_ranks_divide_the_layers(big, install_cards):
    install_cards(22, 22, 40, 40)
    small, large = memory_check.plan_memory(with_options(big, tensor_parallel_size=2))
    assert (list(small.workers), list(large.workers)) == (["prefill-0"], ["decode-0"])
    assert (small.total_bytes, large.total_bytes) == (22 * GIB, 40 * GIB)
    plan, tables = large.workers["decode-0"], 2 * 2 * 128256 * 4096
    assert plan.weight_bytes == pytest.approx(tables + (WEIGHTS - tables) / 2, rel=0.01)
    assert plan.token_bytes == 2**16


def test_what_cannot_fit_is_refused_before_any_download(big, install_cards, monkeypatch):
    install_cards(22)
    fetched, fetch = [], models.fetch_model
    monkeypatch.setattr(
        models, "fetch_model", lambda name, **how: fetched.append(how) or fetch(name, **how)
    )
    with pytest.raises(StartupError, match=r"too little GPU memory.*--prefill 0"):
        serve(big.folder, ClusterOptions(share_memory=False), GatewayOptions(port=0), big.options)
    assert fetched == [{"with_weights": False, "revision": None}]


def test_the_peak_of_loading_must_fit_the_card(big):
    spec = seated(with_options(big, gpu_memory_fraction=1.0, max_step_tokens=64), "decode")
    with pytest.raises(StartupError, match=r"loading needs 20\.2 GiB"):
        plan_gpu(spec, 20 * GIB)
    plans = [plan_gpu(seated(spec, role), 22 * GIB) for role in ("prefill", "decode")]
    assert 22 * GIB - used(plans) >= 2 * 2 * 128256 * 4096


def test_pools_shrink_when_the_weights_turn_out_not_to_be_shared(big):
    card, unshared = 48 * GIB, Loaded(0, WEIGHTS, free_bytes=16 * GIB)
    plans = [plan_gpu(seated(big, role), card, unshared) for role in ("prefill", "decode")]
    assert plans[0].weight_bytes == 2 * WEIGHTS
    assert 0.89 * card < used(plans) <= 0.9 * card

    crowded = plan_gpu(seated(big, "decode"), card, unshared._replace(free_bytes=4 * GIB))
    still_to_allocate = crowded.pool_bytes + crowded.fixed_bytes - CUDA_OVERHEAD_BYTES
    assert 3.99 * GIB < still_to_allocate <= 4 * GIB


@pytest.mark.parametrize(
    ("options", "compiler", "share_memory", "copies"),
    [
        ({}, sys.executable, True, 1),
        ({}, sys.executable, False, 2),
        ({}, "absent-cc", True, 2),
        ({"kernels": "torch"}, sys.executable, True, 2),
        ({"kernels": "torch", "dtype": "bfloat16"}, sys.executable, True, 1),
    ],
)
def test_weights_on_cpu(big, monkeypatch, options, compiler, share_memory, copies):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(memory_check, "host_bytes", lambda: 2**40)
    spec = replace(big, cluster=ClusterOptions(share_memory=share_memory))
    (device,) = memory_check.plan_memory(with_options(spec, device="cpu", **options))
    assert device.workers["decode-0"].weight_bytes == copies * WEIGHTS


def test_a_dry_run_binds_no_port_and_prints_the_pool_that_a_worker_takes(llama, capsys):
    cluster, options = ClusterOptions(dry_run=True), EngineOptions(device="cpu")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        gateway = GatewayOptions(port=taken.getsockname()[1])
        serve(llama.folder, cluster, gateway, options, DecodeOptions())
    runner = make_runner(llama.folder, max_total_tokens=None)
    tokens = runner.capacity.pages * runner.page_size
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "decode-0" in line]
    assert row.split()[-3:] == [f"{tokens:,}", "512", "64"]
    with pytest.raises(StartupError, match="cannot divide"):
        serve(llama.folder, cluster, gateway, replace(options, tensor_parallel_size=61))


def test_an_old_driver_is_named_with_the_remedy(
    llama, install_cards, monkeypatch, tmp_path, caplog
):
    install_cards(22)
    (version := tmp_path / "version").write_text("570.86.15\n")
    monkeypatch.setattr(gpu_assignment, "DRIVER_VERSION", version)
    monkeypatch.setattr(gpu_assignment, "_driver_cuda_version", lambda: (12, 8))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    explanation = "driver 570.86.15 supports only CUDA 12.8, so upgrade the driver to 580 or later"
    assert memory_check.plan_memory(make_spec(llama.folder, device="auto"))[0].name == "CPU"
    assert explanation in caplog.text
    with pytest.raises(StartupError, match=explanation):
        memory_check.plan_memory(make_spec(llama.folder, device="cuda"))


def test_without_a_driver_the_launcher_imports_no_torch(llama):
    spec = msgspec.json.encode(make_spec(llama.folder, device="auto"))
    output = subprocess.check_output([sys.executable, "-c", PLAN_WITHOUT_A_DRIVER, spec], text=True)
    assert output == "CPU False\n"
