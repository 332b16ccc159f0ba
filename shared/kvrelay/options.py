"""Every setting, with its limits and help.

The command line is generated from these structs; each one's docstring is its heading in `--help`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Policy = Literal["lpm", "fcfs", "priority"]
Quantization = Literal["fp8", "int4", "mxfp4"]
ModelImpl = Literal["auto", "native", "transformers"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
LogFormat = Literal["text", "json"]
Label = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_./:@+-]{1,64}\Z")]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=86_400 * 365)]

GPU_PAGE_SIZE = 64  # the keys that attention takes at a time, which it then finds in one place
DEFAULT_MAX_LORAS, DEFAULT_MAX_LORA_RANK = 8, 16
BY_DEVICE = 0  # a page size that the command line left open


def flag(description: str, *aliases: str, negations: tuple[str, ...] = ()) -> Meta:
    """Describes a field's flag. `negations` are further names for a switch's `--no-` form."""
    return Meta(description=description, extra={"aliases": aliases, "negations": negations})


class EngineOptions(Struct, frozen=True, kw_only=True):
    """Workers"""

    device: Annotated[Literal["auto", "cpu", "cuda"], flag("auto takes a GPU if there is one")] = (
        "auto"
    )
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"],
        flag("of weights and activations; auto is the checkpoint's on a GPU and float32 on CPU"),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], flag("auto is --dtype; fp8 holds and sends KV in a byte a value")
    ] = "auto"
    tensor_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=64)],
        flag(
            "GPUs, or processes on CPU, over which each worker spreads the model", "tp-size", "tp"
        ),
    ] = 1
    load_format: Annotated[
        Literal["auto", "dummy"], flag("dummy is seeded random weights, for benchmarks")
    ] = "auto"
    weight_version: Annotated[
        Label | None,
        flag("a label for these weights; other weights may join the cluster under another"),
    ] = None
    quantization: Annotated[
        Quantization | None,
        flag("quantize a plain checkpoint as it loads; by default, as the checkpoint says"),
    ] = None
    packed_scales: Annotated[
        bool, flag("hold MXFP4 scales in half the bytes, wherever that is exact")
    ] = False
    kernels: Annotated[
        Literal["auto", "triton", "cpu", "torch"],
        flag(
            "auto is Triton on a GPU, and on CPU the compiled kernels, "
            "or torch's ops if there is no C compiler"
        ),
    ] = "auto"
    gpu_memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)],
        flag(
            "share of the card for all the workers on it together",
            "gpu-memory-utilization",
            "mem-fraction-static",
        ),
    ] = 0.9
    max_total_tokens: Annotated[
        Count | None,
        flag("KV pool of each worker; by default what the GPU has room for, or 2 GiB on CPU"),
    ] = None
    page_size: Annotated[
        Annotated[int, Meta(ge=1, le=256)],
        flag(f"tokens in a page of KV; {GPU_PAGE_SIZE} on a GPU unless it is given", "block-size"),
    ] = 16
    max_step_tokens: Annotated[
        Count | None,
        flag(
            "token budget of one step; by default 512 on CPU, and on a GPU 512 to 2048 by memory",
            "chunked-prefill-size",
            "max-num-batched-tokens",
        ),
    ] = None
    max_running_requests: Annotated[
        Count | None,
        flag(
            "sequences that one worker runs at once; "
            "by default 64 on CPU, and on a GPU 64 to 256 by memory",
            "max-num-seqs",
        ),
    ] = None
    local_prefill_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=2**31 - 1)],
        flag("a worker computes an uncached remainder up to this long, and does not fetch it"),
    ] = 128
    host_cache_gb: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)],
        flag(
            "GiB of host memory in which each worker keeps pages that its pool evicts",
            "kv-offloading-size",
            "hicache-size",
        ),
    ] = 0.0
    transfer_timeout_seconds: Annotated[
        Seconds, flag("a hand-off that is silent for this long is computed elsewhere")
    ] = 30.0
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        flag(
            f"adapters that a worker holds on its device; by default {DEFAULT_MAX_LORAS}",
            "max-loras-per-batch",
        ),
    ] = None
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        flag(f"the highest rank of an adapter; by default {DEFAULT_MAX_LORA_RANK}"),
    ] = None
    cuda_graphs: Annotated[
        bool,
        flag(
            "replay small steps as CUDA graphs, on Triton kernels",
            negations=("enforce-eager", "disable-cuda-graph"),
        ),
    ] = True


class DecodeOptions(Struct, frozen=True, kw_only=True):
    """Decode workers"""

    enable_jump_forward: Annotated[
        bool,
        flag("emit the tokens that a grammar forces at once", negations=("disable-jump-forward",)),
    ] = True
    speculative: Annotated[
        str | None,
        flag(
            "draft tokens: ngram, a small model with the same tokenizer, or mtp for the "
            "checkpoint's own MTP layer, which prefill workers must be given too"
        ),
    ] = None
    speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None, flag("the longest draft; by default 8")
    ] = None
    logits_processor: Annotated[
        tuple[Annotated[str, Meta(pattern=r"^[\w-]+=[\w.]+:[\w.]+$")], ...],
        flag("NAME=module:Class offers a processor to requests; repeat it for several"),
    ] = ()
    token_gap_ms: Annotated[
        Annotated[float, Meta(ge=0, le=1000)] | None,
        flag(
            "while prefill works for it, step only this often; on a GPU that serve shares with "
            "prefill the default is 44, or 65 with several prompts at prefill, and otherwise 0"
        ),
    ] = None


class GatewayOptions(Struct, frozen=True, kw_only=True):
    """Gateway"""

    host: Annotated[str, flag("address to listen on")] = "127.0.0.1"
    port: Annotated[Port, flag("port to listen on; 0 takes a free one")] = 8000
    api_key: Annotated[
        tuple[Annotated[str, Meta(pattern="^[!-~]+$")], ...],
        flag("require this bearer token; repeat it for several, each with its own cache"),
    ] = ()
    api_key_label: Annotated[
        tuple[Label, ...],
        flag("what logs call each key, in the same order; keys with one label have one share"),
    ] = ()
    fair_shares: Annotated[
        bool, flag("keys share slots, prefill and the queue fairly; off, all have one order")
    ] = True
    share_cache_between_keys: Annotated[
        bool, flag("let API keys reuse each other's pages, and so learn of each other's prompts")
    ] = False
    served_model_name: Annotated[
        str | None, flag("the name that clients use; by default MODEL")
    ] = None
    model_alias: Annotated[
        tuple[str, ...], flag("another name that clients may use; repeat it for several")
    ] = ()
    max_model_len: Annotated[
        Count | None,
        flag("most tokens in a prompt and its reply; by default the model's", "context-length"),
    ] = None
    enable_prefix_caching: Annotated[
        bool,
        flag(
            "reuse KV between requests",
            "enable-radix-attention",
            negations=("disable-radix-attention", "disable-radix-cache"),
        ),
    ] = True
    scheduling_policy: Annotated[
        Policy, flag("order of the queue; lpm is longest cached prefix first", "schedule-policy")
    ] = "lpm"
    max_overtake_seconds: Annotated[
        Annotated[float, Meta(ge=0)],
        flag("after this wait, no later arrival of the same key is admitted ahead of a request"),
    ] = 60.0
    max_queued_requests: Annotated[
        Count, flag("with this many waiting, answer 429 to a key that has its share of them")
    ] = 16_384
    resume_timeout_seconds: Annotated[
        Seconds, flag("how long requests are held while no decode worker is ready")
    ] = 120.0
    fetch_cost: Annotated[
        Annotated[float, Meta(ge=0, le=1)],
        flag("cost of fetching a token's KV, as a share of computing it; at 1 no holder is asked"),
    ] = 0.25
    chat_template: Annotated[str | None, flag("a Jinja file to use in place of the model's")] = None
    tool_call_parser: Annotated[
        str | None, flag("the format of the model's tool calls; by default the template's")
    ] = None
    reasoning_parser: Annotated[
        str | None, flag("the format of the model's reasoning; by default the template's")
    ] = None
    allowed_origins: Annotated[
        tuple[str, ...], flag("an origin whose pages may call the gateway, or *; repeat it")
    ] = ()
    response_store: Annotated[
        Literal["memory", "redis"],
        flag("where /v1/responses keeps conversations; several gateways need redis"),
    ] = "memory"
    response_store_mb: Annotated[Count, flag("MiB of them that each key may keep")] = 256
    response_store_seconds: Annotated[Seconds, flag("how long each is kept")] = 3600.0
    allowed_image_host: Annotated[
        tuple[str, ...], flag("HOST or HOST:PORT that image URLs may name; repeat it for several")
    ] = ()
    max_images: Annotated[Count, flag("most images in one request")] = 16
    max_image_bytes: Annotated[Count, flag("largest image file")] = 20 * 2**20
    max_image_pixels: Annotated[Count, flag("most pixels in one image")] = 50_000_000

    @property
    def has_tenants(self) -> bool:
        return self.fair_shares and len(self.api_key) > 1


class ClusterOptions(Struct, frozen=True, kw_only=True):
    """Processes"""

    prefill: Annotated[
        Annotated[int, Meta(ge=0, le=64)],
        flag("prefill workers; with 0, decode workers compute every prompt"),
    ] = 1
    decode: Annotated[Annotated[int, Meta(ge=1, le=64)], flag("decode workers")] = 1
    share_memory: Annotated[
        bool, flag("workers on one device share their weights, and pass KV through its memory")
    ] = True
    kv_transfer: Annotated[
        Literal["auto", "frames"], flag("frames sends KV over ZeroMQ even within one device")
    ] = "auto"
    dry_run: Annotated[
        bool, flag("print the memory plan, or why the model cannot run, and download no weights")
    ] = False
    drain_timeout_seconds: Annotated[
        Seconds, flag("how long requests may take to finish after Ctrl-C or SIGTERM")
    ] = 30.0
    heartbeat_timeout_seconds: Annotated[
        Annotated[float, Meta(ge=1, le=86_400)],
        flag("a peer that is silent for this long is dropped, and its work goes elsewhere"),
    ] = 10.0
    hang_timeout_seconds: Annotated[
        Annotated[float, Meta(ge=1, le=86_400)],
        flag("a worker that finishes no layer of a step for this long has hung, and is ended"),
    ] = 60.0
    revision: Annotated[
        str | None, flag("the branch, tag or commit of MODEL on the hub; by default main")
    ] = None
    hf_overrides: Annotated[
        str | None,
        flag(
            "a JSON object of fields that replace those of config.json", "json-model-override-args"
        ),
    ] = None
    model_impl: Annotated[
        ModelImpl, flag("whose code runs the model; auto takes kvrelay's, if it has that family")
    ] = "auto"
    lora_modules: Annotated[
        tuple[Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_./:@+-]{1,64}=.")], ...],
        flag("NAME=ADAPTER serves a PEFT folder or hub name as the model NAME; repeat it"),
    ] = ()
    lora_dir: Annotated[
        str | None, flag("allows adapters to be loaded while serving, from under this folder only")
    ] = None
    log_level: Annotated[LogLevel, flag("debug also logs probes and polls")] = "info"
    log_format: Annotated[LogFormat, flag("json writes each line as an object")] = "text"
    otlp_traces_endpoint: Annotated[
        str | None, flag("an OpenTelemetry collector to send spans to; needs the otel extra")
    ] = None

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_modules or self.lora_dir)


class JoinOptions(Struct, frozen=True, kw_only=True):
    """Joining a cluster"""

    redis_url: Annotated[
        str | None, flag("the cluster's directory, as in redis://127.0.0.1:6379/0; required")
    ] = None
    cluster_secret_file: Annotated[
        str | None, flag("holds the secret that every service must know; required off loopback")
    ] = None
    cluster_encryption: Annotated[
        bool, flag("encrypt prompts, tokens and KV between services with CURVE")
    ] = False


class ListenOptions(Struct, frozen=True, kw_only=True):
    """Where a worker listens"""

    host: Annotated[
        str | None, flag("address to listen on; by default loopback if Redis is on loopback")
    ] = None
    port: Annotated[Port, flag("HTTP port of /health, /ready and /metrics; 0 takes a free one")] = 0
    peer_port: Annotated[Port, flag("ZeroMQ port, for other services; 0 takes a free one")] = 0
    advertise_host: Annotated[
        str | None, flag("address for others to dial; by default the one that reaches Redis")
    ] = None
