"""In float32 on CPU, every path through the engine gives transformers' greedy tokens."""

import pytest
import torch

from kvrelay.engine.graphs import BUCKETS
from kvrelay.weights.hub import fetch_model
from kvrelay_kernels.batch import Span
from tests.support.engines import Pair, make_runner
from tests.support.models import FAMILIES, SMOL, Oracle, prompt

COUNT = 12


@pytest.fixture(scope="module", params=[*FAMILIES, pytest.param(SMOL, marks=pytest.mark.slow)])
def model(request, tiny):
    if request.param != SMOL:
        model = tiny(request.param)
        return model, [prompt(length) for length in (45, 32, 17, 1)]
    model = Oracle(str(fetch_model(SMOL, with_weights=True)))
    questions = ["Why does a relay team hand over a baton?", "Name three rivers.", "2+2?", "Hi"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    encode = model.tokenizer.apply_chat_template
    return model, [encode(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


def test_cold_cached_and_batched(model):
    model, prompts = model
    pair = Pair(model.folder)
    cold, warm = pair.generate(prompts[0], COUNT), pair.generate(prompts[0], COUNT)
    assert pair.tokens(cold) == pair.tokens(warm) == model.greedy(prompts[0], COUNT)
    assert (pair.report(cold).cached_tokens, pair.report(warm).cached_tokens) == (0, 32)

    # Greedy tokens alone would pass a small error.
    scored = pair.report(pair.generate(prompts[0], 0, score_from=1, top_logprobs=0)).logprobs
    expected = model.logprobs(prompts[0])[range(len(scored)), prompts[0][1:]]
    assert [each.value for each in scored] == pytest.approx(expected.tolist(), abs=1e-3)

    batch = [pair.submit(each, COUNT) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in batch] == [model.greedy(each, COUNT) for each in prompts]
    pair.assert_at_rest()


@pytest.mark.parametrize("hand_off", [False, True])
def test_chunked_preempted_and_handed_off(model, hand_off):
    model, prompts = model
    # The first two prompts fit together, but their replies do not.
    pair = Pair(
        model.folder,
        overlap_scheduling=hand_off,
        page_size=4,
        max_step_tokens=13,
        max_total_tokens=88,
    )
    batch = [pair.submit(each, COUNT, hand_off=hand_off) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in batch] == [model.greedy(each, COUNT) for each in prompts]
    assert any(pair.updates[id][-1].preemptions for id in batch)
    assert pair.report(batch[0]).transferred_tokens == hand_off * (len(prompts[0]) - 1) // 4 * 4
    pair.assert_at_rest()


@pytest.mark.slow
def test_a_real_mixture_of_experts():
    model = Oracle(str(fetch_model("ibm-granite/granite-3.1-1b-a400m-instruct", with_weights=True)))
    questions = ["Why does a relay team hand over a baton?", "Write a haiku about rivers.", "17*3?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    encode = model.tokenizer.apply_chat_template
    prompts = [encode(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    expected = [model.greedy(each, 32) for each in prompts]
    folder = model.folder
    del model  # each copy takes 5 GB

    pair = Pair(folder)
    batch = [pair.submit(each, 32, hand_off=True) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in batch] == expected


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold garbage
@pytest.mark.parametrize(
    "family",
    [
        "qwen2",
        *(pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES if each != "qwen2"),
    ],
)
def test_triton_kernels_on_the_padded_buffers_of_graphs(tiny, family, monkeypatch):
    """A stand-in capture keeps what a graph keeps: fixed buffers, shapes and grids."""
    monkeypatch.setattr("kvrelay_kernels.triton_ops.attention.MAX_SPLITS", 2)
    model = tiny(family)
    pair = Pair(model.folder, overlap_scheduling=True, kernels="triton", max_step_tokens=16)
    replays = []
    for engine in (pair.prefill, pair.decode):
        engine.runner.capture_graphs(lambda forward: lambda: replays.append(1) or forward())

    prompts = [prompt(length) for length in (37, 3, 2)]
    batch = [pair.submit(each, 3, hand_off=True) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in batch] == [model.greedy(each, 3) for each in prompts]
    assert len(replays) >= 5


@pytest.mark.parametrize("sequences", [3, 5, 9])
def test_padding_writes_nothing_to_the_pool(llama, sequences):
    runner = make_runner(llama.folder)
    runner.capture_graphs(lambda forward: forward)
    assert sequences not in BUCKETS
    runner.run([Span([7], 0, [page + 1]) for page in range(sequences)])
    is_written = ~torch.isnan(runner.pool).all(dim=(0, 1, 4, 5))
    assert is_written.nonzero().tolist() == [[page + 1, 0] for page in range(sequences)]
