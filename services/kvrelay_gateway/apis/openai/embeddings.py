"""`/v1/embeddings`. Each input is a prompt that generates nothing, and is pooled."""

import base64
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from kvrelay.config.model import ModelInfo
from kvrelay_gateway.apis.base import Api, Encoder, Json, new_request_id
from kvrelay_gateway.apis.body import parse_body, pick
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.input.prompts import split_prompts
from kvrelay_gateway.input.request import Request, SamplingParams
from kvrelay_gateway.output.events import Event
from kvrelay_gateway.output.reply import Reply

# The gateway holds each number as float32, as its own JSON, and again in the whole body.
BYTES_PER_NUMBER = 48


class EmbeddingBody(Struct, kw_only=True):
    input: str | list[int | str | list[int]]
    model: str | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool = True
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    service_tier: str | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None


class Embeddings(Api):
    takes_messages = False

    def __init__(self, config: ModelInfo) -> None:
        self._config = config

    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        body, size = parse_body(raw, EmbeddingBody), self._config.hidden_size
        if not (embedding := self._config.embedding):
            raise ApiError(
                400, "this model generates text; /v1/embeddings needs an embedding model"
            )
        if (body.dimensions or size) > size:
            raise bad_field("dimensions", f"may be at most this model's {size}")
        inputs = split_prompts(body.input, "input")
        request = Request(
            id=new_request_id("embd"),
            model=body.model,
            stream=False,
            sampling=pick(SamplingParams, body, max_tokens=0),
            prompts=[embedding.prompt + x if isinstance(x, str) else x for x in inputs],
            add_special_tokens=body.add_special_tokens,
            pooling=embedding.pooling,
            field_names={"prompt": "input"},
            encoder_bytes=len(inputs) * size * BYTES_PER_NUMBER,
        )
        return request, EmbeddingEncoder(body, normalizes=embedding.normalizes)


class EmbeddingEncoder(Encoder):
    def __init__(self, body: EmbeddingBody, *, normalizes: bool) -> None:
        self._dimensions, self._format = body.dimensions, body.encoding_format
        self._normalizes = normalizes

    def choice(self, reply: Reply, index: int, events: list[Event]) -> Json:
        report = reply.jobs[index].report
        assert report and report.embedding
        vector = np.frombuffer(report.embedding, "<f4")[: self._dimensions]
        if self._normalizes:
            vector = vector / (np.linalg.norm(vector) or 1)
        is_text = self._format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_text else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> Json:
        tokens, cached, _ = reply.usage()
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {
            "id": reply.id,
            "object": "list",
            "model": reply.model,
            "data": choices,
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        }
