"""The language on a real server, with transformers as the oracle."""

import asyncio
import dataclasses
import os
import re
import subprocess
import sys
import threading
import weakref
from functools import partial
from statistics import fmean
from typing import Annotated, Literal

import msgspec
import psutil
import pydantic
import pytest

import kvrelay as sgl
from kvrelay.lang.backends.base import default_backend
from tests.support.server import is_running, wait_for

pytestmark = pytest.mark.usefixtures("backend")

GREEDY = {"temperature": 0, "ignore_eos": True}
LONG = "The quick brown fox jumps over the lazy dog. " * 8


def continuation(llama, tokens, count):
    tokens = llama.tokenizer.encode(tokens) if isinstance(tokens, str) else tokens
    return llama.tokenizer.decode(llama.greedy(tokens, count), skip_special_tokens=True)


def rendered(llama, messages, **options):
    return llama.tokenizer.apply_chat_template(messages, tokenize=False, **options)


@sgl.function
def complete(s, text, count=6):
    s += text + sgl.gen("x", count)
    return "returned"


def test_text_and_calls_follow_each_other(llama):
    @sgl.function
    def program(s, first, second="!"):
        s += first + sgl.gen("a", max_tokens=4)
        with s.var_scope("scope"):
            s += second + sgl.gen(max_tokens=2)
        s["own"] = len(s["a"])

    state = program.bind(second=" and")("The fox", **GREEDY)
    a = continuation(llama, "The fox", 4)
    scope = " and" + continuation(llama, f"The fox{a} and", 2)
    assert (state["a"], state["scope"], state["own"], state.text()) == (
        a,
        scope,
        len(a),
        f"The fox{a}{scope}",
    )
    assert ("a" in state, "b" in state, state.error()) == (True, False, None)
    assert state.get_meta_info("a")["completion_tokens"] == 4
    assert (state.usage.calls, state.usage.completion_tokens) == (2, 6)
    with pytest.raises(KeyError, match="there are: a, scope, own"):
        state["b"]


def test_roles_in_all_three_forms_use_the_models_template_and_messages_stay_text(llama):
    @sgl.function
    def program(s, question):
        s += sgl.system("Be brief")
        with s.user():
            s += question
        s += sgl.assistant_begin() + "So" + sgl.gen("a", 4) + sgl.assistant_end()
        s += s.user("And" + sgl.gen("b", 2))

    state = program("Why?", **GREEDY)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    assert state["a"] == continuation(
        llama, rendered(llama, messages, add_generation_prompt=True) + "So", 4
    )
    messages += [
        {"role": "assistant", "content": "So" + state["a"]},
        {"role": "user", "content": "And"},
    ]
    assert state["b"] == continuation(
        llama, rendered(llama, messages, continue_final_message=True), 2
    )
    messages[-1]["content"] += state["b"]
    assert (state.messages(), state.text()) == (messages, rendered(llama, messages))

    lengths = [
        each.get_meta_info("a")["prompt_tokens"] for each in (state, program("Why?<|im_end|>"))
    ]
    assert lengths[1] > lengths[0] + 3


@pytest.mark.parametrize(
    ("primitive", "pattern"),
    [
        (sgl.gen_int("x", 5), r"[-+]?\d*"),
        (sgl.gen("x", 5, dtype="float"), r"[-+]?\d*\.?\d*"),
        (sgl.gen("x", dtype=bool), "True|False"),
        (sgl.gen_string("x", 8), '"[^"]*"?'),
        (sgl.gen("x", regex="[a-c]{3}"), "[a-c]{3}"),
        (sgl.gen("x", json_schema='{"enum": [[1], [2]]}'), r"\[[12]\]"),
        (sgl.gen("x", choices=["yes", "no"]), "yes|no"),
    ],
)
def test_constrained_primitives(primitive, pattern):
    assert re.fullmatch(
        pattern, sgl.function(lambda s: s.__iadd__("Say " + primitive))(seed=0)["x"]
    )


class StructPet(msgspec.Struct):
    kind: Literal["cat", "dog"]
    legs: Annotated[int, msgspec.Meta(ge=0, le=4)]


@dataclasses.dataclass
class DataPet:
    is_tame: bool
    friend: StructPet


class ModelPet(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=5)]


@pytest.mark.parametrize("kind", [StructPet, DataPet, ModelPet])
def test_a_schema_gives_an_instance_or_says_that_it_was_cut(kind):
    @sgl.function
    def program(s, limit):
        s += "A pet: " + sgl.gen("pet", limit, schema=kind)

    assert isinstance(program(None)["pet"], kind)
    assert [type(each) for each in program(None, n=2)["pet"]] == [kind] * 2
    with pytest.raises(ValueError, match="raise max_tokens"):
        program(2)["pet"]


@pytest.mark.parametrize("in_chat", [False, True])
@pytest.mark.parametrize("ending", ["hands", "hands "])  # the second's space joins the next token
def test_select_scores_are_those_of_transformers(llama, in_chat, ending):
    text, choices = LONG + ending, ["the baton", "the dog", "s", "every reply streams"]
    head = (
        rendered(llama, [{"role": "user", "content": "Hi"}], add_generation_prompt=True) * in_chat
    )
    own, scores, priors = llama.tokenizer.encode(head + text), [], []
    for choice in choices:
        tokens = llama.tokenizer.encode(head + text + choice)
        start = next(at for at in range(len(tokens)) if own[at : at + 1] != tokens[at : at + 1])
        for table, ids, first in ((scores, tokens, start), (priors, tokens[start:], 1)):
            logprobs = llama.logprobs(ids)
            table.append([logprobs[at - 1, ids[at]].item() for at in range(first, len(ids))])
    longest = max(map(len, scores))
    ranks = {
        sgl.token_length_normalized: list(map(fmean, scores)),
        sgl.greedy_token_selection: [
            [round(x, 3) for x in each + [fmean(each)] * (longest - len(each))] for each in scores
        ],
        sgl.unconditional_likelihood_normalized: [
            (sum(a) - sum(b)) / len(a) for a, b in zip(scores, priors, strict=True)
        ],
    }

    @sgl.function
    def program(s, method):
        s += sgl.user("Hi") + sgl.assistant_begin() if in_chat else ""
        s += text + sgl.select("x", choices, choices_method=method)

    for method, rank in ranks.items():
        state = program(method)
        meta = state.get_meta_info("x")
        assert state["x"] == choices[rank.index(max(rank))]
        assert meta["normalized_prompt_logprobs"] == pytest.approx(
            list(map(fmean, scores)), abs=1e-4
        )
        assert state.usage.completion_tokens == 0
    assert meta["normalized_unconditional_prompt_logprobs"] == pytest.approx(rank, abs=1e-4)
    usage = program(sgl.token_length_normalized).usage
    assert (usage.calls, usage.cached_tokens) == (
        1,
        4 * ((len(own) - 1 - ending.endswith(" ")) // 16 * 16),
    )


def test_forks_share_their_prefix_and_join_into_lists(llama, backend):
    backend.flush_cache()

    @sgl.function
    def program(s):
        s["kept"] = 1
        s += LONG
        forks = s.fork(3)
        forks += lambda index: f"{index}:"
        forks += sgl.gen("x", 3)
        forks[0] += sgl.gen("only", 1)
        forks += ["a", "b", "c"]
        forks.join()
        with s.copy() as aside:
            aside += sgl.gen("kept", 1) + sgl.gen("aside", 1)
        s.fork(2).__iadd__(["1", "2"]).join("concate_and_append")
        return forks

    state = program(**GREEDY)
    assert state["x"] == [continuation(llama, f"{LONG}{index}:", 3) for index in range(3)]
    assert (len(state["only"]), len(state["aside"]), state["kept"], state.text()) == (
        1,
        1,
        1,
        LONG + "12",
    )
    cached = sorted(fork.get_meta_info("x")["cached_tokens"] for fork in state.ret_value)
    assert cached == [0, *[len(llama.tokenizer.encode(LONG)) // 16 * 16] * 2]


def test_a_seed_repeats_a_run_and_its_forks_still_differ():
    @sgl.function
    def program(s):
        s += "Hi"
        forks = s.fork(4)
        forks += sgl.gen("x", 8)
        forks.join()

    first, second = (program(seed=3, ignore_eos=True)["x"] for _ in range(2))
    assert (first, len(set(first))) == (second, 4)


def test_a_stream_comes_in_pieces_while_the_program_still_runs():
    gate = threading.Event()

    @sgl.function
    def program(s):
        s += sgl.user("Hi") + sgl.assistant(sgl.gen("a", 600))
        gate.wait(60)
        s += sgl.user("More") + sgl.assistant(sgl.gen("b", 20))

    state = program.run(stream=True, **GREEDY)
    pieces = list(state.text_iter("a"))
    gate.set()
    assert len(pieces) > 3
    assert ("".join(pieces), "".join(state.text_iter("b"))) == (state["a"], state["b"])
    assert "".join(state.text_iter()) == state.text() == program(**GREEDY).text()


async def test_async_programs_and_plain_ones_both_work_inside_a_running_loop(llama):
    @sgl.function
    async def program(s, text):
        s += text + sgl.gen("x", 6)
        first = await s.get("x")
        s += sgl.gen("y", 1)
        return first, s["y"]  # blocking is slow here, but works

    expected = continuation(llama, "Hi", 6)
    states = await asyncio.gather(
        program.run_async("Hi", **GREEDY), complete.run_async("Hi", **GREEDY)
    )
    states += [
        program("Hi", **GREEDY),
        complete("Hi", **GREEDY),
        *program.run_batch([["Hi"]], **GREEDY),
    ]
    assert [state["x"] for state in states] == [expected] * 5
    assert states[0].ret_value == (expected, states[0]["y"])

    streamed = program.run("Hi", stream=True, **GREEDY)
    assert "".join([piece async for piece in streamed.text_async_iter()]) == (await streamed).text()


def test_an_error_is_raised_where_a_value_is_read(backend):
    @sgl.function
    def program(s, reads=False):
        s += "Hi" + sgl.gen("before", 1) + sgl.gen("bad", regex="(") + sgl.gen("after", 1)
        forks = s.fork(1)
        forks += sgl.gen("forked", 1)
        forks.join()
        return s["bad"] if reads else None

    for state in (program(), program.run(stream=True)):
        assert isinstance(state["before"], str)
        reads = [state.text, state.sync, lambda state=state: list(state.text_iter())]
        for read in (
            *reads,
            *(partial(state.get_var, name) for name in ("bad", "after", "forked")),
        ):
            with pytest.raises(sgl.BackendError, match="400: regex"):
                read()
        assert state.error().status == 400
    with pytest.raises(sgl.BackendError):
        program(reads=True)
    good, bad = complete.run_batch([{"text": "Hi"}, {"text": None}])
    assert (good.ret_value, type(bad.error())) == ("returned", TypeError)
    with pytest.raises(TypeError):
        bad["x"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sgl.gen("x", temprature=1), "unknown setting 'temprature'"),
        (lambda: sgl.gen("x", regex="a", dtype=int), "only one of dtype and regex"),
        (lambda: sgl.select("x", "ab"), "a list of one or more strings"),
        (lambda: f"{sgl.gen('x')}", "f-string"),
        (lambda: complete("Hi", wrong=1, stream=True), "wrong"),
        (lambda: complete(sgl.user(sgl.user("Hi"))).sync(), "cannot begin inside"),
        (lambda: complete("Hi", stop_regex="a").sync(), "stop_regex: not supported"),
        (lambda: sgl.RuntimeEndpoint(default_backend().url), "401"),
        (lambda: sgl.Runtime("model", no_such_flag=1), "unrecognized arguments: --no-such-flag=1"),
        (lambda: sgl.Runtime("model", page_size=0), "--page-size '0'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError, sgl.BackendError), match=message):
        mistake()


def test_cancelling_a_program_frees_the_server(client):
    state = complete.run("Hi", 2000, stream=True, **GREEDY)
    next(state.text_iter("x"))
    state.cancel()
    assert "cancelled" in str(state.error())
    client.wait_until_idle()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_a_large_batch_is_in_order_with_bounded_threads_and_memory(is_async, capsys):
    threads, alive = [], weakref.WeakSet()

    def note(s, number):
        s += f"{number} " + sgl.gen("x", 1)
        alive.add(s)
        threads.append((threading.active_count(), len(alive)))

    def plain(s, number):
        note(s, number)
        return number, s["x"]

    async def on_the_loop(s, number):
        note(s, number)
        return number, await s.get("x")

    program, before = sgl.function(on_the_loop if is_async else plain), threading.active_count()
    batch = ({"number": number} for number in range(2000))
    states = program.run_batch(batch, generator_style=True, progress_bar=True, max_concurrency=100)
    assert [state.ret_value[0] for state in states] == list(range(2000))
    assert "2000program" in capsys.readouterr().err
    most_threads, most_states = map(max, zip(*threads, strict=True))
    assert most_threads <= before + (3 if is_async else 67)
    assert most_states <= 4 * 100 + 10


@pytest.mark.slow
def test_the_import_loads_no_torch_and_a_runtime_ends_with_its_program(llama):
    program = f"""
import os, sys, kvrelay
assert "torch" not in sys.modules and "transformers" not in sys.modules
runtime = kvrelay.Runtime(model_path={llama.folder!r}, prefill=0, device="cpu")
print(runtime.pid, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        processes = [server, *server.children(recursive=True)]
        owner.kill()
    wait_for(lambda: not any(map(is_running, processes)), "the server to stop")


EXPECTED_OUTPUT = {
    "multi_turn": r"(?s)<\|im_start\|>system.*Name a river there.*assistant\n.*<\|im_end\|>\n",
    "choose_tool": r"(?s)((calculator|search): .*\n){2}",
    "essay_judge": r"Verdict\(summary=.*, grade='[A-D]'\)\n",
    "few_shot": r"(?s)Italy:.*Egypt:.*Spain:.*Chile:.*",
    "self_consistency": r"[-+]?\d* with [1-5] votes\n",
    "tree_of_thought": r"(?s)Problem: .*Step 1:.*Step 2:.*Answer:.*",
}


def test_every_example_runs(runtime, pytestconfig):
    examples = {path.stem: path for path in (pytestconfig.rootpath / "examples").glob("*.py")}
    assert examples.keys() - {"__init__", "banned_words"} == EXPECTED_OUTPUT.keys()
    for name, pattern in EXPECTED_OUTPUT.items():
        result = subprocess.run(
            [sys.executable, examples[name], runtime.url],
            capture_output=True,
            env=os.environ | {"KVRELAY_API_KEY": "key"},
        )
        assert (result.returncode, b"Unclosed" in result.stderr) == (0, False), result.stderr
        assert re.fullmatch(pattern, result.stdout.decode())
