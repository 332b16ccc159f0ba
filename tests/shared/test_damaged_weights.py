"""Checkpoints that differ by one value, or hold a NaN."""

import pytest

from kvrelay.errors import StartupError
from tests.support.engines import Pair, make_runner
from tests.support.models import prompt

EMBEDDING = "model.embed_tokens.weight"


def with_value(model, folder, name, value):
    return model.edited(folder, lambda tensors: tensors[name][77, 5].fill_(value))


def test_one_value_makes_another_model_and_a_copy_does_not(llama, tmp_path):
    copy = llama.edited(tmp_path / "copy", lambda _: None)
    other = with_value(llama, tmp_path / "other", EMBEDDING, 0.25)
    first, same, different = (make_runner(x).fingerprint for x in (llama.folder, copy, other))
    assert first == same != different


@pytest.mark.parametrize(
    "name", ["lm_head", "model.layers.1.mlp.down_proj", "model.layers.0.self_attn.q_proj"]
)
def test_warm_up_finds_a_nan_that_every_token_would_meet(llama, tmp_path, name):
    with pytest.raises(StartupError, match="NaN"):
        make_runner(with_value(llama, tmp_path, f"{name}.weight", float("nan")))


def test_a_nan_that_few_tokens_meet_fails_only_their_requests(llama, tmp_path):
    pair = Pair(with_value(llama, tmp_path, EMBEDDING, float("nan")))
    damaged = [*prompt(20), 77, *prompt(20)]
    failing = [
        pair.submit(damaged, 4, hand_off=True, temperature=1.0, top_p=0.9, top_logprobs=2),
        pair.submit(damaged, 0, score_from=1),
    ]
    sound = pair.submit(prompt(20), 4)
    pair.settle()
    for id in failing:
        assert ("NaN" in pair.updates[id][-1].error, pair.tokens(id)) == (True, [])
    later = pair.generate(prompt(20), 4)
    assert pair.tokens(sound) == pair.tokens(later) == llama.greedy(prompt(20), 4)
    pair.assert_at_rest()
