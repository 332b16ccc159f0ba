"""Jump-forward and speculation, on against off. Prints a Markdown table.

python -m benchmarks.shortcuts jump-forward HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.shortcuts speculation HuggingFaceTB/SmolLM2-360M-Instruct --speculative ngram

Both servers are up together and take turns, so that a machine whose speed drifts slows both. Each
prompt is sent once beforehand, so times are of whole replies to a cached prompt.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.request import urlopen

Json = dict[str, Any]

STORY = (
    "Maria Santos is a 34-year-old nurse who lives in Porto, Portugal. She is married, has two "
    "children and drives to work. She joined the hospital in 2016, after a year at sea as a ship's "
    "medic, and now leads the night shift on the children's ward."
)
CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item.quantity < 0:
            raise ValueError("the quantity of an item cannot be negative")
        subtotal += item.unit_price * item.quantity
    discount = 0.1 * subtotal if subtotal > 100 else 0
    return round((subtotal - discount) * (1 + tax_rate), 2)
"""


def ask(text: str, **fields: object) -> Json:
    return {
        "messages": [{"role": "user", "content": text}],
        "temperature": 0,
        "max_tokens": 160,
    } | fields


def record(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def words(most: int) -> Json:
    return {"type": "string", "maxLength": most}


PROFILE = record(
    name=words(30),
    age={"type": "integer", "minimum": 0, "maximum": 120},
    occupation=words(30),
    home_city=words(30),
    home_country=words(30),
    is_married={"type": "boolean"},
    number_of_children={"type": "integer", "minimum": 0, "maximum": 9},
    year_joined={"type": "integer", "minimum": 1900, "maximum": 2100},
)
CARD = record(**PROFILE["properties"], note=words(120) | {"minLength": 80})
ESSAY = record(title=words(60), summary=words(300) | {"minLength": 200}, moral=words(120))

WORKLOADS = {
    "jump-forward": {
        "record": ask(f"{STORY}\nDescribe her as JSON.", json_schema=PROFILE),
        "record and note": ask(f"{STORY}\nDescribe her as JSON.", json_schema=CARD),
        "prose": ask(f"{STORY}\nSummarize her story as JSON.", json_schema=ESSAY, max_tokens=250),
    },
    "speculation": {
        "copy": ask(f"Repeat this text exactly:\n\n{STORY}"),
        "edit": ask(f"Rename `subtotal` to `amount` in this code:\n\n```python\n{CODE}```"),
        "story": ask("Write a story about a lighthouse.", temperature=1, seed=1, ignore_eos=True),
        "noise": ask("Write anything.", temperature=3, seed=1, ignore_eos=True),
    },
}


class Run(NamedTuple):
    seconds: float
    tokens: list[int]
    stats: Json


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "kvrelay_cli", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert server.stdout is not None
            banners = filter(
                None, (re.match(r"Serving .* at (\S+)", line) for line in server.stdout)
            )
            if not (banner := next(banners, None)):
                sys.exit(f"it did not start; run it to see why: {' '.join(command)}")
            yield banner[1]
        finally:
            server.terminate()


def run(url: str, body: Json) -> Run:
    started = time.perf_counter()
    with urlopen(
        f"{url}/v1/chat/completions", json.dumps(body | {"return_token_ids": True}).encode()
    ) as response:
        reply = json.load(response)
    return Run(time.perf_counter() - started, reply["choices"][0]["token_ids"], reply["stats"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", choices=WORKLOADS)
    parser.add_argument("model")
    parser.add_argument("--speculative", default="ngram")
    parser.add_argument("--repeats", type=int, default=5)
    args, flags = parser.parse_known_args()
    with_it, without = ["--speculative", args.speculative], list[str]()
    if args.feature == "jump-forward":
        with_it, without = [], ["--disable-jump-forward"]

    print(
        "| Workload | Tokens | Forced | Accepted / drafted | Steps | Off, s | On, s "
        "| Speed-up: median (range) | Equal |"
    )
    print("|---" * 9 + "|")
    with (
        serving(args.model, flags + without) as off_url,
        serving(args.model, flags + with_it) as on_url,
    ):
        for name, body in WORKLOADS[args.feature].items():
            for url in (off_url, on_url):
                run(url, body | {"max_tokens": 1})
            pairs = [(run(off_url, body), run(on_url, body)) for _ in range(args.repeats)]
            ratios = [off.seconds / on.seconds for off, on in pairs]
            _, (_, tokens, stats) = pairs[-1]
            cells = [
                name,
                len(tokens),
                f"{stats['forced_tokens'] / len(tokens):.0%}",
                f"{stats['accepted_tokens']} / {stats['drafted_tokens']}",
                stats["model_steps"],
                *(
                    f"{statistics.median(each.seconds for each in side):.2f}"
                    for side in zip(*pairs, strict=True)
                ),
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                "yes" if all(off.tokens == on.tokens for off, on in pairs) else "no",
            ]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
