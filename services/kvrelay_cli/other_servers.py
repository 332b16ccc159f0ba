"""Turns the flags of a `vllm serve` or `sglang serve` line into kvrelay's.

A flag that differs only in name is an alias in `kvrelay.options`, and is not listed here.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvrelay.errors import StartupError
from kvrelay_gateway.formats.families import CALL_FORMATS, REASONING_FORMATS

RENAMED = {
    "-tp": "--tp",
    "-q": "--quantization",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "--model-path": "--model",
    "--lora-paths": "--lora-modules",
    "--uvicorn-log-level": "--log-level-http",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--allowed-media-domains": "--allowed-image-host",
    "--disable-decode-cuda-graph": "--disable-cuda-graph",
    "--no-enforce-eager": "--cuda-graphs",
    "--num-speculative-tokens": "--speculative-tokens",
    "--speculative-num-draft-tokens": "--speculative-tokens",
    "--speculative-draft-model-path": "--speculative",
    "--speculative-model": "--speculative",
}
# Each of these may be followed by several values. The later ones go to the second flag.
WITH_SEVERAL_VALUES = {
    "--served-model-name": "--model-alias",
    "--model-alias": "--model-alias",
    "--api-key": "--api-key",
    "--lora-modules": "--lora-modules",
    "--allowed-image-host": "--allowed-image-host",
    "--allowed-origins": "--allowed-origins",
}


def _table(rows: dict[str, str]) -> dict[str, str]:
    return {f"--{name}": text for names, text in rows.items() for name in names.split()}


# Each row has some flags, and why they are not needed.
NEEDLESS_SWITCHES = _table(
    {
        "trust-remote-code": "remote code is never loaded, and no supported model needs it",
        "enable-auto-tool-choice": "tool calls are always on",
        "enable-reasoning": "reasoning is always parsed",
        "enable-chunked-prefill no-enable-chunked-prefill enable-mixed-chunk": (
            "prefill is always chunked, by --max-step-tokens"
        ),
        "enable-metrics enable-cache-report enable-prompt-tokens-details": "that is always on",
        "enable-request-id-headers enable-server-load-tracking": "that is always on",
        "disable-log-requests enable-log-requests no-enable-log-requests log-requests "
        "disable-log-stats disable-uvicorn-access-log": (
            "each request gets one line with no prompt in it, unless --log-level is warning"
        ),
        "async-scheduling no-async-scheduling disable-overlap-schedule": (
            "scheduling overlaps the steps wherever that helps"
        ),
        "enable-torch-compile disable-custom-all-reduce enable-p2p-check disable-flashinfer "
        "disable-cascade-attn enable-expert-parallel enable-ep-moe enable-dp-attention": (
            "kvrelay chooses its own kernels and layout"
        ),
        "enable-lora": "--lora-modules or --lora-dir alone turns that on",
        "is-embedding": "a checkpoint's own files say whether it embeds",
        "enable-hierarchical-cache": "--host-cache-gb alone turns that on",
        "enable-deterministic-inference": "on CPU, results already do not depend on the batch",
        "skip-server-warmup disable-fastapi-docs disable-frontend-multiprocessing": (
            "kvrelay has no such part"
        ),
    }
)
NEEDLESS_SETTINGS = _table(
    {
        "swap-space": "a preempted request is recomputed from the cache; see --host-cache-gb",
        "seed random-seed": "a request's own seed fixes its draws",
        "attention-backend sampling-backend mm-attention-backend compilation-config "
        "cuda-graph-max-bs cuda-graph-sizes max-seq-len-to-capture torch-compile-max-bs "
        "distributed-executor-backend": "kvrelay chooses its own kernels, graphs and processes",
        "guided-decoding-backend grammar-backend structured-outputs-config": (
            "grammars always run on llguidance"
        ),
        "tokenizer-mode config-format": "transformers' files are always the ones read",
        "generation-config sampling-defaults": "sampling defaults are always OpenAI's",
        "max-prefill-tokens schedule-conservativeness num-scheduler-steps": (
            "--max-step-tokens sizes a step"
        ),
        "speculative-num-steps speculative-eagle-topk ngram-prompt-lookup-max": (
            "drafts adapt their length, up to --speculative-tokens"
        ),
        "log-level-http max-log-len decode-log-interval": "--log-level covers every line",
        "api-server-count tokenizer-worker-num": "a gateway tokenizes on several threads",
        "task runner convert": "a checkpoint's own files say whether it generates or embeds",
        "max-cpu-loras max-loaded-loras lora-target-modules lora-backend": (
            "any projection can be adapted, and idle adapters wait in host memory"
        ),
        "watchdog-timeout": "--hang-timeout-seconds does that",
    }
)
# Each row has some flags, and what to do instead.
UNSUPPORTED = _table(
    {
        "tokenizer tokenizer-path tokenizer-revision": "put its files in MODEL's folder",
        "rope-scaling rope-theta": "give that field of config.json in --hf-overrides",
        "override-generation-config preferred-sampling-params": "send those with each request",
        "download-dir": "set HF_HUB_CACHE to that folder",
        "hf-token": "set HF_TOKEN",
        "cpu-offload-gb": "use --quantization or --tensor-parallel-size to make the model fit",
        "num-gpu-blocks-override kv-cache-memory-bytes": "use --max-total-tokens",
        "hicache-ratio": "use --host-cache-gb",
        "kv-transfer-config disaggregation-mode nnodes node-rank dist-init-addr": (
            "run `kvrelay gateway`, `prefill` and `decode` with one --redis-url"
        ),
        "ssl-keyfile ssl-certfile ssl-ca-certs root-path uds middleware": (
            "put a proxy in front of the gateway"
        ),
        "logits-processors enable-custom-logit-processor": "use --logits-processor",
        "base-gpu-id": "set CUDA_VISIBLE_DEVICES",
        "pooler-config override-pooler-config": "give MODEL sentence-transformers' files",
    }
)


class Flag(NamedTuple):
    name: str
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


Note = Callable[[str], None]


def translate(flag: Flag, note: Note) -> Iterator[Flag]:
    """Yields kvrelay's flags for it, if it needs any."""
    if reason := NEEDLESS_SWITCHES.get(flag.name) or NEEDLESS_SETTINGS.get(flag.name):
        note(f"{flag.name} is not needed: {reason}")
    elif flag.name in UNSUPPORTED:
        raise StartupError(f"{flag.name} is not supported; {UNSUPPORTED[flag.name]}")
    elif flag.name in BY_VALUE and flag.value is not None:
        yield from BY_VALUE[flag.name](flag.name, flag.value, note)
    else:
        yield flag


def _data_parallel(name: str, value: str, note: Note) -> list[Flag]:
    note(f"{name} {value} is read as --decode {value}; --prefill sets the other role's workers")
    return [Flag("--decode", value)]


def _pipeline_parallel(name: str, value: str, note: Note) -> list[Flag]:
    if value != "1":
        raise StartupError(f"{name} is not supported; use --tensor-parallel-size")
    note(f"{name} 1 is not needed")
    return []


def _quantization(name: str, value: str, note: Note) -> list[Flag]:
    if not re.match("awq|gptq|marlin|moe_wna16|compressed.tensors|fbgemm_fp8|modelopt", value):
        return [Flag(name, value)]
    note(f"{name} {value} is not needed: a quantized checkpoint says its own format")
    return []


def _step_tokens(name: str, value: str, note: Note) -> list[Flag]:
    if value != "-1":
        return [Flag(name, value)]
    note(f"{name} -1 is not needed: chunks change no token, and prefill is always chunked")
    return []


def _context_length(name: str, value: str, note: Note) -> list[Flag]:
    if value not in ("-1", "auto"):
        return [Flag(name, value)]
    note(f"{name} {value} is not needed: the limit is the model's, or the pool's if that is less")
    return []


def _speculative_algorithm(name: str, value: str, note: Note) -> list[Flag]:
    if value.lower() == "nextn" or value.lower().endswith("mtp"):
        return [Flag("--speculative", "mtp")]
    if value.lower() not in ("ngram", "standalone", "draft_model"):
        remedy = "use --speculative with ngram, mtp, or a small model that has the same tokenizer"
        raise StartupError(f"{name} {value} is not supported; {remedy}")
    return [Flag("--speculative", "ngram")] if value.lower() == "ngram" else []


def _speculative_config(name: str, value: str, note: Note) -> list[Flag]:
    config = _json_object(name, value)
    model, count = config.pop("model", None), config.pop("num_speculative_tokens", None)
    method = str(config.pop("method", "draft_model" if model else "ngram"))
    flags = _speculative_algorithm(name, method, note) or [Flag("--speculative", str(model))]
    if config:
        note(f"{name} does not need {', '.join(config)}: drafts adapt by themselves")
    return [*flags, Flag("--speculative-tokens", str(count))] if count else flags


def _media_limits(name: str, value: str, note: Note) -> list[Flag]:
    older_form = dict(each.partition("=")[::2] for each in value.split(","))
    limits = _json_object(name, value) if value.lstrip().startswith("{") else older_form
    if (images := str(limits.get("image", 0))) != "0":
        return [Flag("--max-images", images)]
    note(f"{name} is not needed: images take memory only when they are sent")
    return []


def _parser(name: str, value: str, note: Note) -> list[Flag]:
    """The other servers have a name for each model, where kvrelay has one for each format."""
    formats = CALL_FORMATS if name == "--tool-call-parser" else REASONING_FORMATS
    if value in formats:
        return [Flag(name, value)]
    known = ", ".join(formats)
    note(f"{name} {value} is not needed: the chat template shows the format, one of {known}")
    return []


def _origins(name: str, value: str, note: Note) -> list[Flag]:
    """vLLM takes them as a JSON list."""
    listed = re.findall(r'"([^"]+)"', value) if value.startswith("[") else [value]
    return [Flag(name, each) for each in listed]


def _json_object(name: str, value: str) -> dict[str, object]:
    try:
        return dict(json.loads(value).items())
    except (ValueError, AttributeError) as error:
        raise StartupError(f"{name} must be a JSON object") from error


# What these flags mean depends on their values.
BY_VALUE: dict[str, Callable[[str, str, Note], list[Flag]]] = {
    **dict.fromkeys(("--data-parallel-size", "--dp-size", "--dp"), _data_parallel),
    **dict.fromkeys(("--pipeline-parallel-size", "--pp-size"), _pipeline_parallel),
    **dict.fromkeys(("--max-model-len", "--context-length"), _context_length),
    **dict.fromkeys(("--limit-mm-per-prompt", "--limit-mm-data-per-request"), _media_limits),
    **dict.fromkeys(("--tool-call-parser", "--reasoning-parser"), _parser),
    "--allowed-origins": _origins,
    "--quantization": _quantization,
    "--chunked-prefill-size": _step_tokens,
    "--speculative-algorithm": _speculative_algorithm,
    "--speculative-config": _speculative_config,
}
