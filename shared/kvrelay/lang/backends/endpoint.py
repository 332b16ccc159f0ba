"""A running kvrelay server, through its `/generate` route."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from kvrelay.lang.backends.base import Backend, Completion, OnPiece, Usage
from kvrelay.lang.choices import Scored
from kvrelay.lang.loops import CALLS
from kvrelay.lang.settings import Chosen
from kvrelay.lang.transcript import Frame, Transcript

Json = dict[str, Any]

_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_TOP_LEVEL = "return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"
_SCORING = {
    "sampling_params": {"max_new_tokens": 0},
    "return_logprob": True,
    "return_text_in_logprobs": True,
}


class RuntimeEndpoint(Backend):
    """Messages go to the server as messages, so the model's own template frames them."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        *,
        chat_template_name: str | None = None,
        max_retries: int = 4,
        timeout: float = 3600,
    ) -> None:
        """`chat_template_name` is accepted for SGLang's programs; the model's own is used."""
        # Every process of a server imports this module too, and aiohttp is slow to import.
        from kvrelay.lang.backends.http import Http

        self.url = base_url.rstrip("/").removesuffix("/v1")
        api_key = api_key or os.environ.get("KVRELAY_API_KEY", "").split(",")[0].strip()
        self._http = Http(self.url, api_key, max_retries, timeout)
        self.model_info: Json = CALLS.submit(self._http.call("/model_info")).result()
        if frames := self.model_info.get("role_frames"):
            self.frames = {**self.frames, **msgspec.convert(frames, dict[str, Frame])}

    def get_model_name(self) -> str:
        return str(self.model_info["model_path"])

    def flush_cache(self) -> None:
        CALLS.submit(self._http.call("/flush_cache", {})).result()

    def get_server_info(self) -> Json:
        return dict(CALLS.submit(self._http.call("/server_info")).result())

    async def generate(
        self, transcript: Transcript, settings: Chosen, on_piece: OnPiece | None
    ) -> Completion:
        sampling = {_RENAMED.get(name, name): value for name, value in settings.items()}
        body = {name: sampling.pop(name) for name in _TOP_LEVEL if name in sampling}
        body |= _prompt(transcript) | {"sampling_params": sampling}
        if on_piece:
            reply: Any = {"text": ""}
            async for event in self._http.events("/generate", body | {"stream": True}):
                on_piece(event["text"][len(reply["text"]) :])
                reply = event
        else:
            reply = await self._http.call("/generate", body)
        replies = reply if isinstance(reply, list) else [reply]
        metas = [each["meta_info"] for each in replies]
        completion_tokens = sum(meta["completion_tokens"] for meta in metas)
        usage = Usage(
            1,
            metas[0]["prompt_tokens"],
            min(meta["cached_tokens"] for meta in metas),
            completion_tokens,
        )
        has_ended = all(meta["finish_reason"]["type"] == "stop" for meta in metas)
        return Completion([each["text"] for each in replies], has_ended, usage, metas[0])

    async def score(
        self, transcript: Transcript, choices: Sequence[str]
    ) -> tuple[list[Scored], Usage]:
        return await self._score(_prompt(transcript) | {"continuations": choices})

    async def score_alone(self, scored: list[Scored]) -> tuple[list[Scored], Usage]:
        return await self._score({"input_ids": [[id for _, id, _ in each] for each in scored]})

    async def _score(self, prompts: Json) -> tuple[list[Scored], Usage]:
        metas = [
            each["meta_info"] for each in await self._http.call("/generate", prompts | _SCORING)
        ]
        counts = (sum(meta[name] for meta in metas) for name in ("prompt_tokens", "cached_tokens"))
        return [meta["input_token_logprobs"] for meta in metas], Usage(1, *counts)


def _prompt(transcript: Transcript) -> Json:
    if not transcript.is_chat:
        urls = [picture.url for _, picture in transcript.pictures]
        return {"text": transcript.text} | ({"image_data": urls} if urls else {})
    unfinished = transcript.unfinished()
    is_text = isinstance(unfinished["content"], str)
    if transcript.speaker == "assistant" and transcript.messages and is_text:
        return {"messages": transcript.messages, "text": transcript.content}
    return {"messages": [*transcript.messages, unfinished], "continue_final_message": True}
