"""The flags of `kvrelay bench`. Each struct's docstring is its heading in `--help`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvrelay.options import flag

PromptFormat = Literal["ids", "text", "chat"]
Number = Annotated[int, Meta(ge=1, le=10**6)]
Length = Annotated[int, Meta(ge=1, le=2**24)]
Positive = Annotated[float, Meta(gt=0, le=10**9)]


class Shape(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Workload: each of these replaces the named workload's own value"""

    requests: Annotated[Number | None, flag("how many; with --turns, how many conversations")] = (
        None
    )
    concurrency: Annotated[Number | None, flag("keep this many requests in flight")] = None
    rate: Annotated[
        Positive | None, flag("in place of that, Poisson arrivals: this many a second")
    ] = None
    input_tokens: Annotated[Length | None, flag("a prompt's own tokens, in each turn")] = None
    output_tokens: Annotated[Length | None, flag("of each reply; with a trace, the most")] = None
    prefix_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=2**24)] | None, flag("shared tokens before a prompt's own")
    ] = None
    prefixes: Annotated[Number | None, flag("how many different prefixes there are")] = None
    turns: Annotated[
        Annotated[int, Meta(ge=1, le=1000)] | None,
        flag("requests in a conversation, each holding all that went before"),
    ] = None
    cold_prompt_tokens: Annotated[
        Length | None, flag("meanwhile, send uncached prompts of this length")
    ] = None
    cold_prompt_seconds: Annotated[
        Annotated[float, Meta(ge=0.001, le=86_400)] | None, flag("the time between those")
    ] = None
    trace_file: Annotated[str | None, flag("replay this Mooncake-format trace", "trace")] = None
    trace_speed: Annotated[Positive | None, flag("2 replays it in half the time")] = None
    trace_block_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=512)] | None,
        flag("shrink each 512 tokens of its prompts to this many, for a short context"),
    ] = None


class RequestOptions(Struct, frozen=True, kw_only=True):
    """Requests"""

    seed: Annotated[int, flag("of prompts and arrivals; change it to start on a cold cache")] = 0
    prompt_format: Annotated[
        PromptFormat, flag("token ids or words to /completions, or words to /chat/completions")
    ] = "ids"
    vocab_size: Annotated[
        Annotated[int, Meta(ge=64, le=2**24)], flag("token ids are drawn below this")
    ] = 32_000
    temperature: Annotated[Annotated[float, Meta(ge=0, le=100)], flag("0 is greedy")] = 0.0
    extra_body: Annotated[
        str | None, flag("a JSON object of fields for every request; null takes one out")
    ] = None
    warmup_requests: Annotated[
        Annotated[int, Meta(ge=0, le=10_000)], flag("short ones, sent first and not counted")
    ] = 4


class Limits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Goodput: a request counts if it keeps every limit that is given"""

    max_ttft_ms: Annotated[Positive | None, flag("time to its first token")] = None
    max_tpot_ms: Annotated[Positive | None, flag("mean time of each later token")] = None
    max_gap_ms: Annotated[Positive | None, flag("its longest wait between chunks")] = None
    max_latency_ms: Annotated[Positive | None, flag("time to its end")] = None


class OutputOptions(Struct, frozen=True, kw_only=True):
    """Output"""

    json_file: Annotated[
        str | None, flag("save the results here, for `kvrelay bench plot`", "json")
    ] = None
    label: Annotated[str | None, flag("this run's name in a plot; by default the file's")] = None


class PlotOptions(Struct, frozen=True, kw_only=True):
    """Output"""

    output: Annotated[str, flag("the picture: a .png, .svg or .pdf")] = "bench.png"
