"""Recurrent layers read the state of the right position, and snapshots are where prompts branch."""

import random
from array import array

import pytest

from kvrelay.engine.scheduler import Scheduler
from kvrelay.kvcache.radix import RadixCache
from kvrelay.kvcache.states import NULL_SLOT, StateCache
from kvrelay.protocol.messages import Flush, Generate, Holder, Origin, Pages, PeerGone, Sampling
from kvrelay_decode.generation import Generation
from kvrelay_decode.speculation import draft_model
from kvrelay_gateway.input.structured import lark
from tests.support.engines import GATEWAY, Pair
from tests.support.models import prompt
from tests.support.schemas import PERSON
from tests.support.server import Server, cached_tokens, streamed_tokens, tokens_of

SMALL = {"page_size": 4, "max_step_tokens": 32}


@pytest.fixture
def model(tiny):
    return tiny("qwen3.5")


class Store:
    """A slot holds the tokens that its state stands for."""

    def __init__(self):
        self.pool, self.slots = {NULL_SLOT: []}, {}

    def save(self, pages, slots):
        self.slots.update((slot, self.pool[page]) for page, slot in zip(pages, slots, strict=True))

    def load(self, slots, pages):
        self.pool.update((page, self.slots[slot]) for page, slot in zip(pages, slots, strict=True))


@pytest.mark.parametrize("seed", range(120))
def test_no_state_is_read_at_the_wrong_position_and_none_leaks(seed):
    """With drafts that may be rejected, placeholders, cancels, preemption and host memory."""
    rng, store = random.Random(seed), Store()
    size, step, slots = rng.choice([1, 4, 7]), rng.choice([2, 8, 90]), rng.choice([4, 5, 9, 40])
    states, hooks = StateCache(slots, size, store, seed % 3 * 2), lambda _: None
    scheduler = Scheduler(
        RadixCache(200 // size),
        step_tokens=step,
        max_running=8,
        on_admit=hooks,
        on_preempt=hooks,
        sparse=states,
    )
    stems, in_flight, added = [rng.choices(range(9), k=90) for _ in range(3)], [], 0

    def commit(sequence, tokens):
        for token in tokens:
            if sequence.is_finished or sequence.num_committed == len(sequence.tokens):
                return
            if sequence.commit(token, None).finish_reason:
                scheduler.remove(sequence)

    for _ in range(20_000):
        if added < 20 and rng.random() < 0.2:
            tokens = rng.choice(stems)[: rng.randint(1, 90)] + rng.choices(
                range(9), k=rng.randint(0, 9)
            )
            sampling, hints = Sampling(max_tokens=rng.randint(1, 30)), (rng.randrange(20),)
            request = Generate(
                added := added + 1, b"", tokens, len(tokens), sampling, branches=hints
            )
            scheduler.add(Generation(b"", request, size))
        if scheduler.running and rng.random() < 0.01:
            (cancelled := rng.choice(scheduler.running)).is_finished = True
            scheduler.remove(cancelled)
        chunks, sampled, is_urgent = scheduler.plan(), [], rng.random() < 0.5
        if added == 20 and not scheduler:
            break
        spare = step - sum(end - start for _, start, end in chunks)
        for at, (sequence, _, end) in enumerate(chunks):
            if is_urgent and end == len(sequence.tokens) == sequence.num_committed:
                room = min(spare, 5, sequence.max_length - end - 1)
                more = scheduler.extend(sequence, rng.choices(range(2), k=max(0, room)))
                chunks[at], spare = chunks[at]._replace(end=end + more), spare - more

        tables, written = scheduler.reserve(chunks), []
        for (sequence, start, end), (source, *stores) in zip(chunks, tables, strict=True):
            tokens = [x if x >= 0 else in_flight[~x][1][-1] for x in sequence.tokens]
            assert store.pool[source] == tokens[:start] and source not in stores[1:-1:2]
            assert start // size >= sequence.lease.num_published, "wrote a shared page"
            for position, slot in zip(stores[::2], stores[1::2], strict=True):
                assert start < position <= end
                assert all(slot != other[0] for other in tables if other[0] != source)
                store.pool[slot] = tokens[:position]
                written.append(slot)
        assert len(set(written) - {NULL_SLOT}) == len(written)
        for sequence, _, end in chunks:
            scheduler.advance(sequence, end)
            if end == len(sequence.tokens) and sequence.is_growing:
                count = 1 + sum(each >= 0 for each in sequence.tokens[sequence.num_committed :])
                sequence.tokens.extend(array("i", [~len(sampled)]))
                sampled.append((sequence, rng.choices(range(2), k=count)))
        due, in_flight = (in_flight + sampled, []) if is_urgent else (in_flight, sampled)
        for sequence, tokens in due:
            commit(sequence, tokens)
    assert (added, len(scheduler), states.num_pinned, scheduler.cache.counts().pinned) == (
        20,
        0,
        0,
        0,
    )


def cached(pair, model, tokens, **settings):
    id = pair.generate(tokens, 3, **settings)
    assert pair.tokens(id) == model.greedy(tokens, 3)
    return pair.report(id).cached_tokens


@pytest.mark.parametrize("hand_off", [False, True])
def test_a_branch_that_nobody_foresaw_costs_a_little_and_only_once(model, hand_off):
    pair, system = Pair(model.folder, max_total_tokens=4096, **SMALL), prompt(200)
    prompts = [system + prompt(73, seed) for seed in range(4)]
    # The first has a guessed snapshot 256 tokens before its last page, and one 64 before it.
    assert [cached(pair, model, x, hand_off=hand_off) for x in prompts] == [0, 16, 200, 200]
    assert cached(pair, model, prompts[0][:215] + prompt(9), hand_off=hand_off) == 208
    if hand_off:  # Decode has been sent the branch's snapshot, and so needs only the rest.
        assert pair.report(3).transferred_tokens == 72
    pair.decode.handle(GATEWAY, Flush())
    assert cached(pair, model, prompts[0]) == 0
    pair.assert_at_rest()


@pytest.mark.parametrize("hand_off", [False, True])
def test_a_cold_prefix_that_arrives_together_is_computed_once(model, hand_off):
    pair, prompts = Pair(model.folder, **SMALL), [prompt(100) + prompt(30, x) for x in (0, 0, 1, 2)]
    ids = [pair.submit(each, 3, hand_off=hand_off) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [model.greedy(each, 3) for each in prompts]
    assert [pair.report(id).cached_tokens for id in ids] == [0, 128, 100, 100]
    pair.assert_at_rest()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_next_turn_goes_on_from_the_reply_and_one_snapshot_travels(model, overlap):
    pair, tokens = Pair(model.folder, overlap, **SMALL), prompt(50)
    turn = tokens + pair.tokens(pair.generate(tokens, 21, hand_off=True)) + prompt(30)
    assert [sum(x.count for x in pair.messages(Pages) if x.group == at) for at in (0, 1)] == [12, 1]
    assert len(pair.decode.sparse._page_of) == 2  # the prompt's, and only the reply's latest
    assert cached(pair, model, turn, hand_off=True) == 68
    pair.assert_at_rest()


def test_snapshots_wait_in_host_memory_and_are_fetched_from_a_holder(model):
    pair = Pair(model.folder, max_total_tokens=128, host_cache_gb=0.01, **SMALL)
    for seed in range(8):
        pair.generate(prompt(61, seed), 1, hand_off=True)
    id = pair.generate(prompt(61), 3)
    assert (pair.tokens(id), pair.report(id).hit_tokens) == (
        model.greedy(prompt(61), 3),
        {"host": 60},
    )
    pair.decode.handle(GATEWAY, Flush())
    assert cached(pair, model, prompt(61) + prompt(40), holder=Holder("prefill", 20)) == 60
    pair.assert_at_rest()


def test_a_hand_off_that_loses_its_snapshot_costs_only_time(model):
    pair = Pair(model.folder, **SMALL)
    pair.holds = lambda _, message: isinstance(message, Pages) and message.group
    id = pair.generate(prompt(90), 4, hand_off=True)
    assert pair.held
    pair.decode.handle("prefill", PeerGone())
    pair.settle()
    assert pair.tokens(id) == model.greedy(prompt(90), 4)
    pair.assert_at_rest()


@pytest.mark.parametrize("drafter", ["ngram", "qwen3-next"])
def test_drafts_jumps_and_lazy_grammars_change_no_token(tiny, model, drafter, monkeypatch):
    monkeypatch.setattr(draft_model, "relative_cost", lambda *_: 0)
    grammar = {"grammar": f"start: {lark.json_value(PERSON)}"}
    requests = [{}, {"temperature": 30}, grammar]
    requests += {"logit_bias": {9: 50.0}}, {"logit_bias": {8: 99.0, 9: 99.0}, "temperature": 3}
    requests += grammar | {"top_logprobs": 1}, grammar | {"grammar_trigger": "[a-m]"}
    drafting, outputs = {"speculative": drafter if drafter == "ngram" else tiny(drafter).folder}, []
    for overlap, decode in (False, {"enable_jump_forward": False}), (True, {}), (True, drafting):
        pair = Pair(model.folder, overlap, decode=decode, max_total_tokens=400, **SMALL)
        ids = [pair.submit(prompt(7) * 4, 40, hand_off=True, **each) for each in requests]
        pair.settle()
        outputs.append(list(map(pair.tokens, ids)))
        pair.assert_at_rest()
    assert outputs[0] == outputs[1] == outputs[2]
    assert outputs[0][0] == model.greedy(prompt(7) * 4, 40)
    updates = [update for id in ids for update in pair.updates[id]]
    origins = [origin for update in updates for origin in update.origins]
    assert Origin.FORCED in origins
    assert 0 < origins.count(Origin.DRAFTED) < sum(update.drafted for update in updates)


def test_served_chats_hit_where_messages_end_and_streams_survive_a_crash(model):
    with Server(model.folder, "--page-size", 4, "--local-prefill-tokens", 16) as server:

        def chat(*texts):
            roles = "system", "user", "assistant", "user"
            messages = [{"role": x, "content": text} for x, text in zip(roles, texts, strict=False)]
            opening = {"chat_template_kwargs": {"opening": "<think>" * 4}}  # later turns drop it
            reply = server.ok(
                "/v1/chat/completions", {"messages": messages, "max_tokens": 2} | opening
            )
            return cached_tokens(reply), len(
                model.tokenizer.apply_chat_template(messages, return_dict=False)
            )

        system = "Be brief, and kind. " * 5
        whole = model.tokenizer.apply_chat_template(
            [{"role": "system", "content": system}], return_dict=False
        )
        _, first_turn = chat(system, "Why does a relay team hand over a baton? " * 3)
        assert chat(system, "Name three rivers. " * 9)[0] >= len(whole) - 4
        again = chat(system, "Why does a relay team hand over a baton? " * 3, "To win.", "Sure?")
        assert again[0] >= first_turn - 4

        reply = server.complete(prompt(70), 5, n=3)
        assert [tokens_of(reply, at) for at in range(3)] == [model.greedy(prompt(70), 5)] * 3
        events = server.stream(prompt(70), 600)
        first = next(events)
        server.children()["decode-0"].kill()
        rest = list(events)
        assert rest[-1]["stats"]["resumes"] == 1
        assert streamed_tokens([first, *rest]) == tokens_of(server.complete(prompt(70), 600))
