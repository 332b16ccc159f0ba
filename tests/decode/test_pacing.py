import pytest
from msgspec.structs import replace

from kvrelay.config.worker import GpuShare
from kvrelay.options import DecodeOptions
from kvrelay.protocol.messages import Pages
from kvrelay_decode.pacing import Pacer, make_pacer, token_gap_seconds
from tests.support.engines import Pair, make_spec
from tests.support.models import prompt

GAP, BACKLOG_GAP = 0.044, 0.065


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_streams_step_once_a_gap_while_prefill_is_busy_and_freely_after(llama, overlap_scheduling):
    pair = Pair(llama.folder, overlap_scheduling)
    pair.decode.pacer = Pacer(GAP)
    stream = pair.submit(prompt(5), 40)
    for _ in range(4):
        pair.turn()
    pair.holds = lambda sender, message: isinstance(message, Pages)
    waiting = pair.submit(prompt(100), 3, hand_off=True)
    pair.settle()  # so a paced worker sleeps, and does not spin
    count = len(pair.tokens(stream))
    assert count < 10
    assert pair.decode.pause == pytest.approx(GAP)

    pair.now += GAP * 0.9
    pair.settle()
    assert len(pair.tokens(stream)) == count
    pair.now += GAP * 0.2
    pair.settle()
    assert len(pair.tokens(stream)) == count + 1

    newcomer = pair.generate(prompt(3), 5)
    assert pair.tokens(newcomer), "a first token never waits"

    pair.release()
    pair.settle()
    assert pair.tokens(stream) == llama.greedy(prompt(5), 40)
    assert pair.tokens(waiting) == llama.greedy(prompt(100), 3)
    pair.assert_at_rest()


def stall_prefill(pair, prompts):
    pair.holds = lambda sender, message: isinstance(message, Pages)
    for seed in range(prompts):
        pair.submit(prompt(40, seed=seed + 1), 3, hand_off=True)


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_the_step_after_a_first_token_is_paced(llama, overlap_scheduling):
    pair = Pair(llama.folder, overlap_scheduling)
    pair.decode.pacer = Pacer(GAP)
    stall_prefill(pair, 1)
    assert len(pair.tokens(pair.generate(prompt(5), 10))) == 1


def test_a_stream_is_paced_again_once_it_has_been_recomputed(llama):
    pair = Pair(llama.folder, overlap_scheduling=True)
    pair.decode.pacer = Pacer(GAP)
    stall_prefill(pair, 1)
    stream = pair.generate(prompt(5), 10)
    pair.decode.scheduler.preempt(pair.decode.scheduler.running[-1])
    pair.settle()
    assert len(pair.tokens(stream)) == 2
    assert pair.decode.pause == pytest.approx(GAP)
    pair.release()
    pair.settle()
    assert pair.tokens(stream) == llama.greedy(prompt(5), 10)


@pytest.mark.parametrize(
    ("given", "prompts", "gap"), [(None, 1, GAP), (None, 2, BACKLOG_GAP), (25, 2, 0.025)]
)
def test_the_default_gap_follows_the_load_and_a_given_one_is_fixed(llama, given, prompts, gap):
    share, options = GpuShare(2, 0.5, with_prefill=True), DecodeOptions(token_gap_ms=given)
    pair = Pair(llama.folder)
    spec = replace(make_spec(llama.folder), gpu_share=share, decode=options)
    pair.decode.pacer = make_pacer(spec, "cuda")
    stall_prefill(pair, prompts)
    pair.generate(prompt(5), 10)
    assert pair.decode.pause == pytest.approx(gap)


def test_by_default_only_a_gpu_that_prefill_shares_is_paced(llama):
    alone = make_spec(llama.folder)
    shared = replace(alone, gpu_share=GpuShare(2, 0.5, with_prefill=True))
    asked = replace(alone, decode=DecodeOptions(token_gap_ms=25))
    cases = (alone, "cuda"), (shared, "cpu"), (shared, "cuda"), (asked, "cpu")
    assert [token_gap_seconds(*case) for case in cases] == [0, 0, GAP, 0.025]
