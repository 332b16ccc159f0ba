import pytest
from msgspec.structs import replace

from kvrelay.engine.memory import GpuShare
from kvrelay.options import DecodeOptions
from kvrelay.protocol.messages import Pages
from kvrelay_decode.pacing import Pacer, token_gap_seconds
from tests.support.engines import Pair, make_spec
from tests.support.models import prompt

GAP = 0.04


@pytest.mark.parametrize("steps_ahead", [False, True])
def test_streams_step_once_a_gap_while_prefill_is_busy_and_freely_after(llama, steps_ahead):
    pair = Pair(llama.folder, steps_ahead)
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


def test_by_default_only_a_gpu_that_prefill_shares_is_paced(llama):
    alone = make_spec(llama.folder)
    shared = replace(alone, gpu_share=GpuShare(2, 0.5, with_prefill=True))
    asked = replace(alone, decode=DecodeOptions(token_gap_ms=25))
    cases = (alone, "cuda"), (shared, "cpu"), (shared, "cuda"), (asked, "cpu")
    assert [token_gap_seconds(*case) for case in cases] == [0, 0, GAP, 0.025]
