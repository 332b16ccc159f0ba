"""Request bodies for a plan's turns. They are made as they are sent, since a trace's are huge."""

import hashlib
from typing import Any

import msgspec
import numpy

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.options import RequestOptions
from kvrelay_cli.commands.bench.workloads import Piece, Turn

# Common enough that most tokenizers spend one token on each, its space included.
WORDS = """air art back bank bed bird blue boat body book box boy call car case cat child city class
cold day dog door end eye face fact farm field fire fish food foot form game girl gold green group
hand head heart hill home horse hour house idea job key king land law letter life light line list
man map mind money month moon name night north note page paper part place plan point power rain red
river road rock room rule school sea ship side song sound star state stone story street sun table
team time town tree voice wall water way week wind word work world year""".split()  # noqa: SIM905


def common_fields(model: str, options: RequestOptions) -> dict[str, Any]:
    """Returns what every request holds. None stands for a field that is to be left out."""
    try:
        extra = msgspec.json.decode(options.extra_body or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StartupError(f"--extra-body must be a JSON object: {error}") from error
    return {
        "model": model,
        "temperature": options.temperature,
        "seed": options.seed if options.temperature else None,
        "ignore_eos": True,
        "return_token_ids": options.prompt_format == "ids" or None,
    } | extra


class History:
    """A history is one conversation so far."""

    def __init__(self, salt: str, options: RequestOptions, fields: dict[str, Any]) -> None:
        self.path = "/chat/completions" if options.prompt_format == "chat" else "/completions"
        self.num_tokens = 0  # as planned; for words, the server's count may differ
        self._salt, self._options, self._fields = salt, options, fields
        self._ids: list[int] = []
        self._messages: list[dict[str, str]] = []

    def ask(self, turn: Turn) -> dict[str, Any]:
        self.num_tokens += turn.input_tokens
        prompt: dict[str, Any]
        if self._options.prompt_format == "ids":
            for piece in turn.pieces:
                self._ids += self._ids_of(piece)
            prompt = {"prompt": self._ids}
        else:
            words = (WORDS[at] for piece in turn.pieces for at in self._draw(piece, 0, len(WORDS)))
            self._messages.append({"role": "user", "content": " ".join(words)})
            if self._options.prompt_format == "chat":
                prompt = {"messages": self._messages}
            else:
                prompt = {"prompt": "".join(each["content"] for each in self._messages)}
        body = prompt | {"max_tokens": turn.output_tokens} | self._fields
        return {name: value for name, value in body.items() if value is not None}

    def hear(self, turn: Turn, text: str, ids: list[int]) -> None:
        """If the server gave no ids, others stand in, and the reply's own KV goes unused."""
        self.num_tokens += turn.output_tokens
        if self._options.prompt_format == "ids":
            stand_in = Piece(f"reply to {turn.pieces[-1].name}", turn.output_tokens)
            self._ids += ids or self._ids_of(stand_in)
        else:
            self._messages.append({"role": "assistant", "content": text})

    def _ids_of(self, piece: Piece) -> list[int]:
        size = self._options.vocab_size
        return self._draw(piece, size // 32, size)  # many vocabularies begin with control tokens

    def _draw(self, piece: Piece, low: int, high: int) -> list[int]:
        """A hash and not a generator, so that no release of a library can change a prompt."""
        noise = hashlib.shake_128(f"{self._salt}{piece.name}".encode()).digest(4 * piece.length)
        drawn: list[int] = (low + numpy.frombuffer(noise, "<u4") % (high - low)).tolist()
        return drawn
