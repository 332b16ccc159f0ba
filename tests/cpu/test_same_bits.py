"""On the compiled kernels, nothing but its own tokens changes a request's logprobs."""

import pytest
import torch

from tests.support.engines import Pair
from tests.support.models import prompt

COUNT = 10
SAMPLING = {"temperature": 1.0, "top_p": 0.9, "seed": 7, "top_logprobs": 3}


def logprobs(pair, id):
    return [each for update in pair.updates[id] for each in update.logprobs or ()]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {}),
        ("granite-moe", {}),
        ("qwen3", {"dtype": "bfloat16"}),
        ("mixtral", {"dtype": "float16"}),
        ("llama-biased", {"quantization": "int4", "kv_cache_dtype": "fp8"}),
        ("qwen3-moe", {"quantization": "fp8", "dtype": "bfloat16"}),
        ("gemma4-moe", {}),
        ("deepseek-v3", {"dtype": "bfloat16"}),
        ("gpt-oss", {"quantization": "mxfp4"}),
        *(pytest.param(x, {}, marks=pytest.mark.slow) for x in ("minimax-m2", "gemma4-small")),
        ("granite", {"quantization": "mxfp4", "packed_scales": True, "dtype": "float16"}),
    ],
    ids=str,
)
def test_alone_batched_chunked_cached_handed_off_and_resumed(tiny, family, options):
    folder, tokens = tiny(family).folder, prompt(590)
    pair = Pair(folder, max_step_tokens=1024, **options)
    alone = pair.generate(tokens, COUNT, **SAMPLING)
    expected, output = logprobs(pair, alone), pair.tokens(alone)
    assert len(expected) == COUNT

    torch.set_num_threads(3)
    cached = pair.generate(tokens, COUNT, **SAMPLING)
    assert (pair.report(cached).cached_tokens, logprobs(pair, cached)) == (576, expected)

    for hand_off in (False, True):
        pair = Pair(folder, page_size=5, max_step_tokens=37, **options)
        prompts = [prompt(23), tokens, [*tokens[:540], 5], prompt(1)]
        _, batched, *_ = [pair.submit(x, COUNT, hand_off=hand_off, **SAMPLING) for x in prompts]
        pair.settle()
        assert bool(pair.report(batched).transferred_tokens) == hand_off
        assert logprobs(pair, batched) == expected

    pair = Pair(folder, **options)
    resumed = pair.generate(tokens, COUNT, output=output[:6], hand_off=True, **SAMPLING)
    assert logprobs(pair, resumed) == expected[6:]
