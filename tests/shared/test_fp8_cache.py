import torch

from kvrelay.protocol.messages import FetchFailed
from tests.support.engines import Pair, make_runner
from tests.support.models import prompt


def test_it_doubles_a_16_bit_pool_and_halves_its_pages(llama, monkeypatch):
    monkeypatch.setattr("kvrelay.worker.memory.CPU_POOL_BYTES", 2**20)
    plain, small = (
        make_runner(llama.folder, dtype="float16", max_total_tokens=None, kv_cache_dtype=kind)
        for kind in ("auto", "fp8")
    )
    assert small.capacity.pages == 2 * plain.capacity.pages
    assert small.read_pages([0]).nbytes == small.page_bytes == plain.page_bytes // 2


def test_pages_are_the_same_computed_handed_off_or_restored_from_host_memory(llama):
    options = {"kv_cache_dtype": "fp8", "max_total_tokens": 256, "host_cache_gb": 0.01}
    expected = (local := Pair(llama.folder, **options)).tokens(local.generate(prompt(200), 20))
    pair = Pair(llama.folder, **options)
    assert pair.tokens(pair.generate(prompt(200), 20, hand_off=True)) == expected
    pair.generate(prompt(230, seed=1), 1)
    restored = pair.generate(prompt(200), 20)
    assert pair.tokens(restored) == expected
    assert pair.report(restored).hit_tokens["host"] > 0


def test_logprobs_stay_close_to_the_exact_ones(llama):
    tokens, pair = prompt(200), Pair(llama.folder, kv_cache_dtype="fp8")
    report = pair.report(pair.generate(tokens, 0, score_from=1, top_logprobs=0))
    ours = torch.tensor([each.value for each in report.logprobs])
    exact = llama.logprobs(tokens)[range(199), tokens[1:]]
    assert 0 < (ours - exact).abs().mean() < 0.1 * exact.std()


def test_workers_with_different_caches_exchange_no_pages(llama):
    pair = Pair(llama.folder, prefill_options={"kv_cache_dtype": "fp8"})
    assert pair.tokens(pair.generate(prompt(50), 5, hand_off=True)) == llama.greedy(prompt(50), 5)
    assert "kv_dtype fp8 against auto" in pair.messages(FetchFailed)[0].reason
