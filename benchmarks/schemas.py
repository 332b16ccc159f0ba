"""How many real JSON Schemas are accepted, and whether their output is valid.

python -m benchmarks.schemas FOLDER

FOLDER holds a schema in each .json file. Text is drawn from each grammar at random, with no model,
and checked with `jsonschema`.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jsonschema import Draft202012Validator, validators
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvrelay.grammar import GrammarError, grammar_tokenizer, new_matcher
from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.input.structured.sources import GrammarSource
from kvrelay_gateway.input.structured.writer import GrammarWriter

DRAWS, MOST_TOKENS, END = 5, 20_000, 256


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def draw(matcher: LLMatcher, closers: list[int], rng: random.Random) -> Iterator[int]:
    """It favours what ends a value, or a string or a list would seldom end."""
    for _ in range(MOST_TOKENS):
        if matcher.is_stopped():
            return
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(mask, bitorder="little").nonzero()[0].tolist()
        closing = [each for each in closers if each in allowed]
        token = rng.choice(closing if closing and rng.random() < 0.3 else allowed)
        matcher.consume_token(token)
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    tokenizer, rng, counts = byte_tokenizer(), random.Random(0), Counter[str]()
    info = TokenizerInfo(tokenizer.to_str(), END + 1, [END])
    writer, for_matchers = GrammarWriter(info), grammar_tokenizer(info)
    closers = [*tokenizer.encode('"]},').ids, END]
    for path in sorted(parser.parse_args().folder.glob("*.json")):
        schema = json.loads(text := path.read_text())
        try:
            grammar, _ = writer.write(GrammarSource("schema", text, is_json=True))
        except GrammarError as error:
            counts["schemas refused"] += 1
            print(f"{path.name}: {error}")
            continue
        counts["schemas accepted"] += 1
        validator = validators.validator_for(schema, Draft202012Validator)(schema)
        for _ in range(DRAWS):
            matcher = new_matcher(for_matchers, grammar)
            output = tokenizer.decode(list(draw(matcher, closers, rng)))
            if matcher.is_error() or not matcher.is_stopped():
                counts["outputs unfinished"] += 1
            elif validator.is_valid(json.loads(output)):
                counts["outputs valid"] += 1
            else:
                counts["outputs invalid"] += 1
                print(f"{path.name}: invalid: {output[:500]}")
    print(*(f"{count} {what}" for what, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
