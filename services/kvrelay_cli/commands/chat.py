"""`kvrelay chat`. Replies go to standard output, and everything else to standard error."""

import asyncio
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.options import Count, flag
from kvrelay_cli.remote import Delta, Model, Remote, RemoteError, RemoteOptions, Usage
from kvrelay_cli.terminal import one_line, printable

KEYS = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves."


class ChatOptions(Struct, frozen=True, kw_only=True):
    """Conversation"""

    system: Annotated[str | None, flag("a system message to begin with")] = None
    max_tokens: Annotated[Count | None, flag("the longest reply; by default the server's")] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None, flag("0 is greedy; by default the server's")
    ] = None
    seed: Annotated[int | None, flag("fixes the random draws")] = None


@dataclass
class Reply:
    """Shows a reply as it comes, and keeps what the summary needs."""

    text: str = ""
    finish_reason: str | None = None
    usage: Usage | None = None
    _sent_at: float = field(default_factory=time.perf_counter)
    _first_at: float | None = None
    _is_thinking: bool = False

    def show(self, delta: Delta) -> None:
        if delta.thought or delta.content:
            self._first_at = self._first_at or time.perf_counter()
        if delta.thought:
            self._is_thinking = True
            _aside(printable(delta.thought), end="")
        if delta.content:
            self._end_thought()
            self.text += delta.content
            print(printable(delta.content), end="", flush=True)

    def end(self) -> None:
        self._end_thought()
        print(flush=True)

    def summary(self) -> str:
        now, usage = time.perf_counter(), self.usage
        facts = [f"{usage.completion_tokens} tokens"] if usage else []
        if self._first_at:
            if usage and usage.completion_tokens > 1:
                facts.append(f"{(usage.completion_tokens - 1) / (now - self._first_at):.1f} tok/s")
            facts.append(f"first token in {1000 * (self._first_at - self._sent_at):.0f} ms")
        if usage and usage.cached_tokens is not None:
            facts.append(f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached")
        if self.finish_reason != "stop":
            endings = {None: "cancelled", "length": "cut at the length limit"}
            facts.append(endings.get(self.finish_reason) or one_line(str(self.finish_reason)))
        return f"[{', '.join(facts)}]"

    def _end_thought(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            _aside("")


class Conversation:
    def __init__(self, remote: Remote, options: ChatOptions) -> None:
        self._remote, self._options = remote, options
        self.model = asyncio.run(self._find_model())
        self.turns: list[dict[str, str]] = []

    def say(self, text: str) -> Reply:
        """A reply that is cancelled stays as far as it came. A turn that fails is forgotten."""
        turns, reply = [*self.turns, {"role": "user", "content": text}], Reply()
        try:
            asyncio.run(self._stream(turns, reply))
        except RemoteError:
            if reply.text:
                reply.end()
            raise
        reply.end()
        if reply.text:
            self.turns = [*turns, {"role": "assistant", "content": reply.text}]
        return reply

    async def _find_model(self) -> Model:
        async with self._remote:
            return await self._remote.find_model()

    async def _stream(self, turns: list[dict[str, str]], reply: Reply) -> None:
        async with self._remote:
            # Cancelling it closes the connection, which is what cancels the request.
            task = asyncio.create_task(self._receive(turns, reply))
            with _on_ctrl_c(lambda *_: task.get_loop().call_soon_threadsafe(task.cancel)):
                await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def _receive(self, turns: list[dict[str, str]], reply: Reply) -> None:
        options = self._options
        system = [{"role": "system", "content": options.system}] if options.system else []
        fields = {
            "model": self.model.id,
            "messages": system + turns,
            "max_tokens": options.max_tokens,
            "temperature": options.temperature,
            "seed": options.seed,
        }
        body = {name: value for name, value in fields.items() if value is not None}
        async for chunk in self._remote.stream("/chat/completions", body):
            reply.usage = chunk.usage or reply.usage
            for choice in chunk.choices or ():
                reply.show(choice.delta)
                reply.finish_reason = choice.finish_reason or reply.finish_reason


def chat(remote: RemoteOptions, options: ChatOptions) -> None:
    conversation = Conversation(Remote(remote), options)
    assert isinstance(sys.stdin, io.TextIOWrapper) and isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(errors="replace")
    if is_typed := sys.stdin.isatty():
        sys.stdin.reconfigure(errors="replace")
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # between a reply and the prompt
        _aside(f"Chatting with {one_line(conversation.model.id)}.\n{KEYS}")
    else:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")

    has_worked = was_cancelled = False
    for line in filter(None, map(str.strip, _typed_lines() if is_typed else sys.stdin)):
        if line in ("/exit", "/quit"):
            return
        if line == "/help":
            _aside(KEYS)
        elif line == "/clear":
            conversation.turns.clear()
            _aside("[cleared]")
        else:
            try:
                reply = conversation.say(line)
            except RemoteError as error:
                if not (is_typed and has_worked):
                    raise
                _aside(f"[error: {error}{'; /clear starts afresh' * (error.status == 400)}]")
                continue
            _aside(reply.summary())
            if was_cancelled and not reply.finish_reason and not is_typed:
                raise KeyboardInterrupt  # or there would be no way out of a long file
            has_worked, was_cancelled = True, not reply.finish_reason


def _typed_lines() -> Iterator[str]:
    import readline  # gives `input` editing and history

    readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    while True:
        try:
            with _on_ctrl_c(_interrupt_once):
                line = _prompt("\n> ")
            yield line
        except KeyboardInterrupt:
            _aside("\n[Ctrl-D or /exit leaves]")
        except EOFError:
            _aside("")
            return


def _prompt(text: str) -> str:
    if sys.stdout.isatty():
        return input(text)
    _aside(text, end="")
    return input()


def _interrupt_once(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def _on_ctrl_c(handler: Callable[..., object]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _aside(text: str, end: str = "\n") -> None:
    is_dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if is_dim else text, end=end, file=sys.stderr, flush=True)
