"""LoRA adapters give peft's greedy tokens on every path, or are refused by name."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions
from kvrelay.weights.peft import AdapterSource
from kvrelay_kernels.batch import Span
from tests.support.adapters import TinyAdapter
from tests.support.engines import Pair, make_runner
from tests.support.models import prompt

COUNT = 8
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def adapters(llama, root):
    patterns = {"rank_pattern": {"up_proj": 9}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}}
    return [
        TinyAdapter(llama, root / "all", 1, r=20, lora_alpha=10),
        TinyAdapter(llama, root / "some", 2, target_modules=["q_proj", "v_proj"], use_rslora=True),
        TinyAdapter(llama, root / "patterns", 3, target_modules=["up_proj", "o_proj"], **patterns),
    ]


def run_mixed(pair, models, prompts, **settings):
    cases = [(model, tokens) for tokens in prompts for model in models]
    ids = [
        pair.submit(tokens, COUNT, adapter=getattr(model, "adapter", None), **settings)
        for model, tokens in cases
    ]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [x.greedy(tokens, COUNT) for x, tokens in cases]
    pair.assert_at_rest()
    return ids


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
def test_a_mixed_batch_cold_cached_handed_off_and_resumed(llama, adapters, root, kernels):
    models, tokens = [llama, *adapters], prompt(37)
    assert len({tuple(each.greedy(tokens, COUNT)) for each in models}) == len(models)
    pair = Pair(llama.folder, True, lora_dir=str(root), max_lora_rank=20, kernels=kernels)
    ids = run_mixed(pair, models, [tokens, prompt(2)], hand_off=True)
    assert [pair.report(id).transferred_tokens for id in ids[:4]] == [32] * 4
    assert [pair.report(id).cached_tokens for id in run_mixed(pair, models, [tokens])] == [32] * 4

    expected = adapters[0].greedy(prompt(20), COUNT)
    id = pair.generate(prompt(20), COUNT, output=expected[:3], adapter=adapters[0].adapter)
    assert pair.tokens(id) == expected[3:]


def test_more_adapters_than_slots_take_turns_and_the_base_never_waits(llama, adapters, root):
    options = {"max_loras": 1, "max_lora_rank": 20, "page_size": 4, "max_total_tokens": 64}
    pair = Pair(llama.folder, lora_dir=str(root), **options)
    ids = run_mixed(pair, [*adapters, llama], [prompt(21), prompt(22)], hand_off=True)
    order = list(pair.updates)
    assert order.index(ids[3]) < order.index(ids[1]) < order.index(ids[4])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),
        ("qwen3.5", "all-linear"),
        ("gemma4-moe", ["q_proj", "k_proj", "o_proj"]),
        ("qwen3-next", ["in_proj_qkvz", "in_proj_ba", "q_proj", "out_proj"]),
        ("deepseek-v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_matrices_that_are_fused_or_interleaved(tiny, tmp_path, family, targets):
    model = tiny(family)
    adapter = TinyAdapter(model, tmp_path / "a", target_modules=targets)
    run_mixed(Pair(model.folder, lora_dir=str(tmp_path)), [adapter, model], [prompt(21)])


def test_over_a_quantized_base(llama, adapters, root):
    def logits(slots, **options):
        runner = make_runner(llama.folder, lora_dir=str(root), max_lora_rank=20, **options)
        runner.write_adapter(1, *runner.adapters.read(adapters[0].adapter))
        return runner.model.logits(runner.run([Span(prompt(16), 0, [1])], None, None, (), slots))

    exact, quantized = logits([1]), logits([1], quantization="fp8")
    assert (quantized - exact).norm() < (logits([]) - exact).norm() / 4


def test_a_step_without_adapters_launches_nothing_for_them(llama, adapters, root, monkeypatch):
    pair, calls = Pair(llama.folder, lora_dir=str(root), kernels="torch"), []
    pair.generate(prompt(5), 2, adapter=adapters[1].adapter)
    monkeypatch.setattr("kvrelay_kernels.reference.add_lora", lambda *_: calls.append(1))
    pair.generate(prompt(5), 2)
    assert not calls
    pair.generate(prompt(5), 2, adapter=adapters[1].adapter)
    assert calls


def renamed(old, new):
    return lambda tensors: tensors.update({k.replace(old, new): tensors.pop(k) for k in [*tensors]})


@pytest.mark.parametrize(
    ("config", "edit", "cause"),
    [
        ({"use_dora": True}, None, "DoRA"),
        ({"modules_to_save": ["embed_tokens"]}, None, "such as embeddings"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, None, "adapters on experts"),
        ({"peft_type": "IA3"}, None, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "changes the base's weights"),
        ({"lora_alpha": "x"}, None, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, None, "adapter_config.json is not valid"),
        ({}, renamed("0.self_attn", "0.mlp.experts.3"), "adapters on experts"),
        ({}, renamed("model.layers.0.self_attn.q_proj", "lm_head"), "lm_head"),
        ({}, renamed("0.self_attn.q_proj", "0.self_attn.k_proj"), "made for another base"),
        ({}, lambda x: x.pop(f"{Q}.lora_B.weight"), "needs both"),
        ({}, lambda x: x[f"{Q}.lora_B.weight"].fill_(torch.nan), "NaN"),
        ({}, lambda x: x.clear(), "changes none"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llama, adapters, tmp_path, config, edit, cause):
    folder = shutil.copytree(adapters[1].folder, tmp_path / "a")
    path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if edit:
        edit(tensors := {name: each.clone() for name, each in load_file(weights).items()})
        save_file(tensors, weights)
    slots = make_runner(llama.folder, lora_dir=str(tmp_path), kernels="torch").adapters
    with pytest.raises(StartupError, match=f"adapter a: .*{cause}"):
        slots.read(slots.source.identify("a", "a"))


def test_only_files_under_the_folder_are_read(adapters, root, tmp_path):
    source = AdapterSource(ClusterOptions(lora_dir=str(tmp_path)))
    (tmp_path / "link").symlink_to(adapters[0].folder)
    for path in (str(adapters[0].folder), f"../{root.name}/all", "link"):
        with pytest.raises(StartupError, match="must lie under --lora-dir"):
            source.identify("a", path)
    (tmp_path / "loop").symlink_to("loop")
    for path in ("missing", "a\0b", "loop"):
        with pytest.raises(StartupError, match="adapter a: "):
            source.identify("a", path)


def test_an_adapter_that_cannot_be_read_fails_only_its_own_requests(llama, adapters, root):
    pair = Pair(llama.folder, lora_dir=str(root))
    stale, too_wide = replace(adapters[1].adapter, digest="0"), adapters[0].adapter
    ids = [pair.submit(prompt(20), COUNT, adapter=each) for each in (stale, too_wide)]
    run_mixed(pair, [llama, adapters[1]], [prompt(20)])
    errors = [pair.updates[id][0].error for id in ids]
    assert "not those that the gateway read" in errors[0]
    assert "rank 20 is more than --max-lora-rank 16" in errors[1]

    plain = Pair(llama.folder)
    id = plain.generate(prompt(5), 1, adapter=too_wide)
    assert "without --lora-modules" in plain.updates[id][0].error
