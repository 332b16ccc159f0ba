"""Programs in the language, against the same calls made one by one with caching off.

python -m benchmarks.programs HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from typing import Any
from urllib.request import urlopen

import kvrelay as sgl
from examples.essay_judge import ESSAY, judge
from examples.few_shot import answer
from examples.tree_of_thought import think
from kvrelay.kvcache.hashing import count_held, page_hashes, reusable_pages, token_array

Json = dict[str, Any]


def sums(count: int, seed: int) -> list[tuple[str, int]]:
    rng = random.Random(seed)
    pairs = [(rng.randrange(10, 99), rng.randrange(10, 99)) for _ in range(count)]
    return [
        (f"A shelf holds {a} books, and {b} more are added. How many does it hold?", a + b)
        for a, b in pairs
    ]


SHOTS = "".join(f"Q: {question}\nA: {total}\n" for question, total in sums(24, seed=0))
PROGRAMS: dict[str, Callable[[sgl.Backend], Any]] = {
    "few-shot": lambda backend: answer.bind(shots=SHOTS).run_batch(
        [{"question": question} for question, _ in sums(32, seed=1)], backend=backend, temperature=0
    ),
    "judge": lambda backend: judge.run_batch(
        [{"essay": f"Draft {n}.\n{ESSAY}"} for n in range(4)], backend=backend, temperature=0
    ),
    "tree of thought": lambda backend: think.run_batch(
        [{"problem": question} for question, _ in sums(3, seed=2)],
        backend=backend,
        temperature=0.8,
        seed=0,
    ),
}


class Recording(sgl.Runtime):
    """Keeps every call with its reply, in the order of the replies."""

    def start_recording(self) -> list[tuple[Json, Any]]:
        calls, call = [], type(self._http).call

        async def record(path: str, body: Any = None) -> Any:
            reply = await call(self._http, path, body | {"return_input_ids": True})
            calls.append((body, reply))
            return reply

        self._http.call = record  # type: ignore[method-assign]
        return calls


def hit_rates(calls: list[tuple[Json, Any]], page_size: int) -> tuple[float, float]:
    """The real one, and that of an unlimited cache of pages if the calls had come one by one."""
    held, total, hits, best = set[bytes](), 0, 0, 0
    for _, reply in calls:
        for each in reply if isinstance(reply, list) else [reply]:
            prompt, meta = each["input_ids"], each["meta_info"]
            # The last token of a reply is never run, and the first that is scored needs logits.
            names = page_hashes(b"", token_array(prompt + each["output_ids"][:-1]), page_size)
            reusable = reusable_pages(
                len(prompt) - len(meta.get("input_token_logprobs", ())), page_size
            )
            best += page_size * count_held(names[:reusable], held)
            total, hits = total + len(prompt), hits + meta["cached_tokens"]
            held.update(names)
    return hits / total, best / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    print(
        "| Program | Calls | One by one, s | As a program, s | Speed-up | Hit rate (of the best) |"
    )
    print("|---" * 6 + "|")
    with Recording(model) as runtime, sgl.Runtime(model, disable_radix_cache=True) as plain:
        page_size = runtime.get_server_info()["page_size"]
        for name, run in PROGRAMS.items():
            calls, started = runtime.start_recording(), time.perf_counter()
            for state in run(runtime):
                state.sync()
            together = time.perf_counter() - started
            for body, _ in calls:
                urlopen(f"{plain.url}/generate", json.dumps(body).encode()).close()
            alone = time.perf_counter() - started - together
            hit_rate, best = hit_rates(calls, page_size)
            cells = f"{len(calls)} | {alone:.1f} | {together:.1f} | {alone / together:.1f}"
            print(f"| {name} | {cells} | {hit_rate:.3f} ({hit_rate / best:.0%}) |", flush=True)


if __name__ == "__main__":
    main()
