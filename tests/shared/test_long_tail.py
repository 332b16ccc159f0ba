"""Every causal model that transformers has either gives its tokens, or is refused by name."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvrelay.errors import StartupError
from tests.support.engines import Pair
from tests.support.models import prompt

pytestmark = pytest.mark.slow

SMALL = {
    "vocab_size": 400,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "sliding_window": 21,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 2,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "vocab_size_per_layer_input": 400,
    "ffn_dim": 96,
    "word_embed_proj_dim": 64,
}
MOST_PARAMETERS = 50_000_000


def tiny_model(kind):
    """Only the fields that its config has are made small, so that no stray one changes it."""
    usual = transformers.AutoConfig.for_model(kind)
    known = usual.to_dict().keys() | usual.attribute_map.keys()
    small = {name: value for name, value in SMALL.items() if name in known}
    if "kv_lora_rank" in known:
        small |= {"num_key_value_heads": 4, "head_dim": usual.qk_rope_head_dim}
    config = transformers.AutoConfig.for_model(kind, **small)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.data.normal_(mean=float("norm" in name and "weight" in name), std=0.15)
    return model.float().eval()


@pytest.fixture
def record(request):
    """With LONG_TAIL set to a file, each model's outcome is added to it as a line of JSON."""

    def write(outcome):
        with Path(os.environ.get("LONG_TAIL", os.devnull)).open("a") as file:
            print(json.dumps([request.node.callspec.id, outcome]), file=file)

    return write


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_tiny_model_is_exact_or_refused(kind, tmp_path, record):
    tokens = prompt(45)
    try:
        model = tiny_model(kind)
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        model.save_pretrained(tmp_path)
        assert expected.isfinite().all()
    except Exception as error:
        record("not built")
        pytest.skip(f"no tiny model: {error!r:.100}")
    try:
        pair = Pair(str(tmp_path), max_step_tokens=13, page_size=4, max_total_tokens=256)
    except StartupError as error:
        record(f"refused: {error}")
        assert str(error)
        return
    other = pair.submit(prompt(9), 30)
    ours = pair.generate(tokens[:-1], 1, hand_off=True, top_logprobs=5)
    assert len(pair.tokens(other)) == 30
    ((ids, values),) = [zip(*each.logprobs[0].top, strict=True) for each in pair.updates[ours]]
    assert values == pytest.approx(expected[-2, list(ids)].tolist(), abs=2e-3)
    assert values[0] == pytest.approx(expected[-2].max().item(), abs=2e-3)
    record("native" if pair.decode.runner.config.is_native else "through transformers")
