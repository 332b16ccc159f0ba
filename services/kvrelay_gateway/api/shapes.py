"""OpenAI's reply objects."""

import secrets
import time
from itertools import groupby
from typing import Any

from kvrelay_gateway.api.intake import Order, new_request_id
from kvrelay_gateway.choice import Delta, ScoredToken
from kvrelay_gateway.text.tool_calls import CallPiece
from kvrelay_gateway.text.vocabulary import Vocabulary

Json = dict[str, Any]


class Shaper:
    """Shapes one reply, whole or as chunks."""

    def __init__(self, order: Order, model: str, vocabulary: Vocabulary) -> None:
        self._order, self._vocabulary = order, vocabulary
        chat_kind = "chat.completion.chunk" if order.stream else "chat.completion"
        self.id = order.id or new_request_id(is_chat=order.is_chat)
        self._head = {
            "id": self.id,
            "object": chat_kind if order.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._has_extras = order.with_logprobs or order.with_token_ids or order.with_token_origins

    def envelope(self, choices: list[Any], **more: Json) -> Json:
        return {**self._head, "choices": choices, **more}

    def shows_only_text(self, delta: Delta) -> bool:
        """Whether `choice` would make of it what it makes of an empty one, but for the text."""
        has_more = self._has_extras or delta.is_first or delta.finish_reason or delta.calls
        return not (has_more or any(delta.thoughts))

    def choice(self, delta: Delta) -> Json:
        order, text = self._order, "".join(delta.texts)
        choice: Json = {"index": delta.index}
        if order.is_chat:
            choice["delta" if order.stream else "message"] = self._message(delta, text)
        else:
            choice["text"] = text
        choice["logprobs"] = self._logprobs(delta.scored) if order.with_logprobs else None
        choice["finish_reason"] = delta.finish_reason
        if order.with_token_ids:
            choice["token_ids"] = delta.tokens
        if order.with_token_origins:
            choice["token_origins"] = [
                {"origin": origin.name.lower(), "text": text} for origin, text in delta.origins
            ]
        return choice

    def _message(self, delta: Delta, text: str) -> Json:
        message: Json = {"role": "assistant"} if delta.is_first else {}
        message["content"] = None if delta.calls and not text else text
        if thought := "".join(delta.thoughts):
            message["reasoning_content"] = thought
        if delta.calls:
            by_call = groupby(delta.calls, key=lambda piece: piece.number)
            message["tool_calls"] = [self._call(list(pieces)) for _, pieces in by_call]
        return message

    def _call(self, pieces: list[CallPiece]) -> Json:
        """Only a call's first chunk has its id and name."""
        function = {"arguments": "".join(piece.arguments for piece in pieces)}
        call: Json = {"index": pieces[0].number} if self._order.stream else {}
        if name := pieces[0].name:
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            function = {"name": name} | function
        return call | {"function": function}

    def _logprobs(self, scored: list[ScoredToken]) -> Json:
        return (self._chat_logprobs if self._order.is_chat else self._completion_logprobs)(scored)

    def _chat_logprobs(self, scored: list[ScoredToken]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            label, data = self._vocabulary.label(token), self._vocabulary.bytes_of(token)
            return {"token": label, "logprob": logprob, "bytes": list(data)}

        content = [
            entry(token, logprob.value) | {"top_logprobs": [entry(*each) for each in logprob.top]}
            for token, logprob, _ in scored
            if logprob
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, scored: list[ScoredToken]) -> Json:
        label = self._vocabulary.label

        def alternatives(each: ScoredToken) -> dict[str, float] | None:
            """The token itself is always among them. Of two with one label, the likelier stays."""
            if not each.logprob:
                return None
            table: dict[str, float] = {}
            for token, value in (*each.logprob.top, (each.token, each.logprob.value)):
                table.setdefault(label(token), value)
            return table

        return {
            "tokens": [label(each.token) for each in scored],
            "token_logprobs": [each.logprob and each.logprob.value for each in scored],
            "top_logprobs": [alternatives(each) for each in scored],
            "text_offset": [each.text_offset for each in scored],
        }
