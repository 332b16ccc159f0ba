import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.options import ClusterOptions
from kvrelay.weights.hub import fetch_model
from kvrelay.worker import memory
from kvrelay_cli.launcher.gpu_assignment import gpu_share
from tests.support.engines import make_runner, qkv_weight

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(llama, tmp_path):
    return Path(shutil.copytree(llama.folder, tmp_path / "a model"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "architecture 'LlamaForToken"),
        ({"model_type": "brand_new"}, "model_type 'brand_new'"),
        ({"model_type": "mamba"}, "model_type 'mamba' .* a recurrent state"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "rope type 'dynamic'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization 'hqq'"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok 9"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"num_hidden_layers": "many"}, "config.json is not valid"),
    ],
)
def test_what_cannot_be_run_exactly_is_named(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        read_model_info(folder)


def test_importing_every_family_loads_no_torch():
    program = "import sys, kvrelay.models.registry; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("module", "unused"),
    [
        ("kvrelay.grammar", {"aiohttp"}),
        ("kvrelay_cli.main", {"huggingface_hub", "redis"}),
        ("kvrelay_gateway.server", {"huggingface_hub", "redis"}),
    ],
)
def test_a_slow_import_waits_until_it_is_needed(module, unused):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unused.intersection(loaded)


def test_an_older_config_reads_like_todays(tiny, folder):
    today = Path(tiny("llama3").folder)
    config = json.loads((today / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    del config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    assert read_model_info(folder) == read_model_info(today)


def test_end_tokens_come_from_the_generation_config_if_it_has_any(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[5, 9])
    assert read_model_info(folder).eos_tokens == (5, 9)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    assert read_model_info(folder).eos_tokens == (1,)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(UP), f"no tensor {UP}"),
        (lambda tensors: tensors.update({UP: torch.zeros(3, 3)}), rf"{UP} is .* \[3, 3\]"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), f"{UP} is torch.int8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, edit, cause):
    edit_tensors(folder, edit)
    with pytest.raises(StartupError, match=cause):
        make_runner(str(folder))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "block_sparse_moe.experts.0.w1.weight"),
        ("mixtral", "block_sparse_moe.gate.weight"),
        ("qwen3-moe", "mlp.experts.5.down_proj.weight"),
        ("granite-moe", "block_sparse_moe.input_linear.weight"),
    ],
)
def test_a_missing_tensor_of_a_mixture_is_named(tiny, family, name, tmp_path):
    folder = Path(shutil.copytree(tiny(family).folder, tmp_path / "model"))
    edit_tensors(folder, lambda tensors: tensors.pop(f"model.layers.1.{name}"))
    with pytest.raises(StartupError, match=f"no tensor model.layers.1.{name}"):
        make_runner(str(folder))


@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe", "granite-moe"])
def test_experts_that_are_saved_as_transformers_holds_them_load_alike(tiny, family, tmp_path):
    model = tiny(family)
    model.model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    x = torch.randn(7, 96)
    fused, original = (make_runner(each).model.layers[1] for each in (str(tmp_path), model.folder))
    assert torch.equal(fused.mlp(x), original.mlp(x))


def test_a_git_lfs_pointer_and_a_missing_shard_are_named(folder, tiny, tmp_path):
    (folder / "model.safetensors").write_text("version 1\noid sha256:00\nsize 12\n")
    with pytest.raises(StartupError, match="Git LFS pointer"):
        make_runner(str(folder))

    sharded = Path(shutil.copytree(tiny("qwen2").folder, tmp_path / "sharded"))
    shard = sorted(sharded.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        make_runner(str(sharded))


def test_the_fingerprint_follows_the_weights_and_not_the_folder(folder, llama):
    original = make_runner(llama.folder).fingerprint
    assert make_runner(str(folder)).fingerprint == original
    edit_tensors(folder, lambda tensors: tensors[UP].mul_(1.001))
    assert make_runner(str(folder)).fingerprint != original


def test_dummy_weights_need_no_file_and_are_the_same_every_time(folder):
    (folder / "model.safetensors").unlink()
    first, second = (make_runner(str(folder), load_format="dummy").model for _ in range(2))
    assert torch.equal(qkv_weight(first, 1), qkv_weight(second, 1))
    assert not torch.equal(qkv_weight(first, 0), qkv_weight(first, 1))


def test_a_path_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(StartupError, match="neither a folder nor a model"):
        fetch_model(str(tmp_path / "absent"), with_weights=False)


@pytest.mark.parametrize(
    ("options", "interpret", "cause"),
    [
        ({"kernels": "triton"}, "0", "TRITON_INTERPRET=1"),
        ({"kernels": "triton", "dtype": "bfloat16"}, "1", "bfloat16"),
        ({"max_total_tokens": 5}, "0", "--max-total-tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused(llama, monkeypatch, options, interpret, cause):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(StartupError, match=cause):
        make_runner(llama.folder, **options)


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (0, 1), (2, 1), (1, 2)])
def test_workers_that_share_a_gpu_fill_the_budget_and_no_more(prefill, decode):
    budget, worker_bytes, token_bytes = 72 * memory.GIB, 17 * memory.GIB, 128 * 1024
    cluster = ClusterOptions(prefill=prefill, decode=decode)
    tokens = [
        memory.gpu_pool_tokens(budget, worker_bytes, gpu_share(cluster, role), token_bytes)
        for role in ["prefill"] * prefill + ["decode"] * decode
    ]
    used = sum(worker_bytes + memory.CUDA_OVERHEAD_BYTES + each * token_bytes for each in tokens)
    assert budget - len(tokens) * token_bytes <= used <= budget


def test_too_little_gpu_memory_names_the_remedy():
    with pytest.raises(StartupError, match="--prefill 0"):
        memory.gpu_pool_tokens(22 * memory.GIB, 17 * memory.GIB, memory.GpuShare(2, 0.75), 2**17)


def test_a_pool_that_is_asked_for_must_fit_the_memory_fraction():
    card = 40 * memory.GIB, 17 * memory.GIB, memory.GpuShare(2, 0.25), 2**17
    assert memory.gpu_pool_tokens(*card, asked=16384) == 16384
    with pytest.raises(StartupError, match="each a pool of 16384 tokens"):
        memory.gpu_pool_tokens(*card, asked=16385)
