"""What is particular to some families: their wrappers, their rotary angles and their latent."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvrelay.config.model import read_json
from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions
from kvrelay.protocol.messages import Pages
from kvrelay.worker.startup import start_runner
from kvrelay_cli.launcher.models import describe_worker, prepare_model
from kvrelay_kernels.batch import Span
from tests.support.engines import Pair, make_runner
from tests.support.models import YARN, TinyModel, prompt
from tests.support.quantized import write_copy


def worker_logprobs(folder, tokens, max_model_len=None, **cluster):
    options = EngineOptions(device="cpu", max_total_tokens=256)
    spec = describe_worker(
        "decode", folder, max_model_len, options, DecodeOptions(), ClusterOptions(**cluster)
    )
    runner = start_runner(spec)
    return runner.model.logits(runner.run([Span(tokens, 0, range(1, 9))])).log_softmax(
        1
    ), spec.model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "wrapper", "body", "head"),
    [
        ("gemma3", "gemma3", "language_model.model.", "language_model.lm_head"),
        ("gemma4-moe", "gemma4", "model.language_model.", "lm_head"),
        ("ministral3", "mistral3", "language_model.model.", "language_model.lm_head"),
        ("deepseek-v3", "kimi_k25", "language_model.model.", "language_model.lm_head"),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text(tiny, tmp_path, family, wrapper, body, head):
    model = tiny(family)
    tensors = {
        name.replace("model.", body, 1).replace("lm_head", head): each
        for name, each in load_file(f"{model.folder}/model.safetensors").items()
    }
    folder = write_copy(model.folder, tmp_path / "m", tensors | {"vision_tower.x": torch.ones(1)})
    config = Path(folder, "config.json")
    config.write_text(
        json.dumps({"model_type": wrapper, "text_config": json.loads(config.read_text())})
    )
    logprobs, info = worker_logprobs(folder, prompt(40))
    assert_close(logprobs, model.logprobs(prompt(40)))
    assert info.image_token is None


def test_longrope_takes_one_table_by_the_longest_context_allowed(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
    rope |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 13]}
    model = TinyModel(
        "phi3",
        tmp_path,
        rope_parameters=rope,
        original_max_position_embeddings=32,
        sliding_window=None,
    )
    digests = set()
    for limit, length in (32, 30), (64, 50), (None, 50):
        logprobs, info = worker_logprobs(model.folder, prompt(length), limit)
        assert_close(logprobs, model.logprobs(prompt(length)))
        digests.add(info.digest())
    assert len(digests) == 2  # so workers whose keys differ share no page


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_overrides_turn_yarn_on_and_lengthen_the_context(tiny, tmp_path, field):
    model, folder = tiny("qwen3-yarn"), tmp_path / "plain"
    config = Path(shutil.copytree(model.folder, folder), "config.json")
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": YARN["rope_theta"]}}
    config.write_text(
        json.dumps(json.loads(config.read_text()) | plain | {"max_position_embeddings": 32})
    )
    yarn = {name: value for name, value in YARN.items() if name != "rope_theta"}
    logprobs, info = worker_logprobs(
        str(folder), prompt(50), hf_overrides=json.dumps({field: yarn})
    )
    assert_close(logprobs, model.logprobs(prompt(50)))
    assert info.context_length == 2048
    with pytest.raises(StartupError, match="--hf-overrides must be a JSON object"):
        prepare_model(str(folder), None, with_weights=False, hf_overrides="[1]")


def test_a_config_may_hold_pythons_infinity(llama, tmp_path):
    config = json.loads(Path(llama.folder, "config.json").read_text())
    limits = [float("inf"), {"__float__": "Infinity"}]
    (path := tmp_path / "config.json").write_text(json.dumps(config | {"limits": limits}))
    assert read_json(path)["limits"] == [float("inf")] * 2
    assert read_model_info(tmp_path).hidden_size == config["hidden_size"]


def test_only_the_latent_is_handed_off(tiny):
    model = tiny("deepseek-v3")
    pair, hf = Pair(model.folder), model.model.config
    pair.holds = lambda _, message: isinstance(message, Pages)
    pair.generate(prompt(33), 1, hand_off=True)
    per_token = hf.num_hidden_layers * (hf.kv_lora_rank + hf.qk_rope_head_dim) * 4
    assert sum(len(data) for *_, data in pair.held) == 32 * per_token


@pytest.mark.parametrize(
    "family", ["gemma4-moe", "gemma4-small", "deepseek-v3", "gpt-oss", "glm4-moe", "qwen3-next"]
)
def test_the_memory_plan_counts_a_familys_weights(tiny, family):
    model = tiny(family)
    counted = read_model_info(Path(model.folder)).num_parameters
    assert counted == pytest.approx(model.model.num_parameters(), rel=0.03)


def test_what_transformers_modules_cannot_run_exactly_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match="--tensor-parallel-size is not supported"):
        make_runner(tiny("through-transformers").folder, tensor_parallel_size=2)
    shape = {"vocab_size": 99, "d_model": 32, "attention_heads": 2, "num_layers": 1, "ffn_dim": 8}
    transformers.XGLMConfig(**shape).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"'xglm' is not supported: .* attention interface"):
        make_runner(str(tmp_path), load_format="dummy")


def test_model_impl_chooses_whose_code_runs_a_model(llama, tiny):
    logprobs, info = worker_logprobs(llama.folder, prompt(40), model_impl="transformers")
    assert_close(logprobs, llama.logprobs(prompt(40)))
    assert not info.is_native and read_model_info(Path(llama.folder), impl="native").is_native
    with pytest.raises(StartupError, match="has no native family"):
        read_model_info(Path(tiny("through-transformers").folder), impl="native")


def test_a_hybrid_with_a_vision_tower_as_transformers_saves_it(tiny, tmp_path):
    text = tiny("qwen3.5-moe").model.config.to_dict()
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(tiny("qwen3.5-moe").model.model.state_dict())
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([prompt(40)])).logits[0].detach().log_softmax(-1)
    assert_close(worker_logprobs(str(tmp_path), prompt(40))[0], expected)
