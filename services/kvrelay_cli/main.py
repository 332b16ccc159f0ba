"""Reads the command line and runs the command."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from kvrelay import __version__
from kvrelay.errors import STARTUP_FAILED, StartupError
from kvrelay.heap import begin_loading
from kvrelay.logs import start_logging
from kvrelay.options import (
    BY_DEVICE,
    ClusterOptions,
    DecodeOptions,
    EngineOptions,
    GatewayOptions,
    JoinOptions,
    ListenOptions,
)
from kvrelay_cli.command_line import parse_service
from kvrelay_cli.commands.batch.command import BatchOptions, batch
from kvrelay_cli.commands.bench import kernels
from kvrelay_cli.commands.bench.command import bench
from kvrelay_cli.commands.bench.options import (
    Limits,
    OutputOptions,
    PlotOptions,
    RequestOptions,
    Shape,
)
from kvrelay_cli.commands.bench.plot import plot
from kvrelay_cli.commands.bench.workloads import WORKLOADS_HELP
from kvrelay_cli.commands.chat import ChatOptions, chat
from kvrelay_cli.commands.check.command import CheckOptions, check
from kvrelay_cli.commands.secret import write_secret
from kvrelay_cli.commands.serve import serve
from kvrelay_cli.flags import O, add_flags, is_given, read_options, switch_names
from kvrelay_cli.remote import RemoteOptions

logger = logging.getLogger(__name__)

# Each command's options, and which of their fields if it does not take them all.
Flags = dict[type[Struct], tuple[str, ...] | None]
_OF_EVERY_ROLE = (
    *("drain_timeout_seconds", "heartbeat_timeout_seconds", "revision", "hf_overrides"),
    *("model_impl", "lora_modules", "lora_dir", "log_level", "log_format", "otlp_traces_endpoint"),
)
_WORKER: Flags = {
    JoinOptions: None,
    ListenOptions: None,
    EngineOptions: None,
    GatewayOptions: ("max_model_len",),
    ClusterOptions: (*_OF_EVERY_ROLE, "hang_timeout_seconds"),
}
SERVICES: dict[str, tuple[str, Flags]] = {
    "serve": (
        "run a gateway with prefill and decode workers, and restart any that dies",
        {ClusterOptions: None, GatewayOptions: None, EngineOptions: None, DecodeOptions: None},
    ),
    "gateway": (
        "run one gateway of a cluster",
        {JoinOptions: None, GatewayOptions: None, ClusterOptions: _OF_EVERY_ROLE},
    ),
    "prefill": ("run one prefill worker of a cluster", _WORKER | {DecodeOptions: ("speculative",)}),
    "decode": ("run one decode worker of a cluster", _WORKER | {DecodeOptions: None}),
}
CLIENTS: dict[str, tuple[str, Flags]] = {
    "chat": ("talk to a served model", {RemoteOptions: None, ChatOptions: None}),
    "batch": (
        "run a JSONL file of requests in the format of OpenAI's Batch API",
        {BatchOptions: None, RemoteOptions: ("url", "api_key", "timeout_seconds")},
    ),
    "bench": (
        "measure any OpenAI-compatible server under load",
        dict.fromkeys((RemoteOptions, Shape, RequestOptions, Limits, OutputOptions)),
    ),
}
TOOLS: dict[str, tuple[str, Flags]] = {
    "check": (
        "test this machine's kernels, graphs, shared memory and a served hand-off",
        {EngineOptions: ("device", "dtype", "kernels"), CheckOptions: None},
    ),
}
COMMANDS = SERVICES | CLIENTS | TOOLS
REQUESTS_FAILED = CHECK_FAILED = 1


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvrelay", description="An LLM inference server.")
    parser.add_argument("--version", action="version", version=f"kvrelay {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str, usage: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=purpose,
            prog=f"kvrelay {name}",
            usage=f"kvrelay {name} {usage}",
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            allow_abbrev=False,
        )
        if name in COMMANDS:
            command.epilog = "Each flag can also be set as KVRELAY_<FLAG>, as in KVRELAY_API_KEY."
            for options, only in COMMANDS[name][1].items():
                add_flags(command, options, only)
        return command

    for name, (purpose, flags) in SERVICES.items():
        required = " --redis-url URL" if JoinOptions in flags else ""
        command = add(name, purpose, f"MODEL{required} [options]")
        command.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
        # `parse_service` takes these out, so they are here only for the help.
        command.add_argument(
            "--model", "--model-path", dest="named", metavar="MODEL", help="MODEL, as a flag"
        )
        command.add_argument("--config", metavar="FILE", help="a YAML file of `flag: value`")
    command = add("secret", "write a random cluster secret to FILE, unless it exists", "FILE")
    command.add_argument("file", metavar="FILE")
    add("check", TOOLS["check"][0], "[options]")
    add("chat", CLIENTS["chat"][0], "[options]")
    command = add("batch", CLIENTS["batch"][0], "INPUT --output FILE [options] [-- SERVE FLAGS]")
    command.add_argument("input", metavar="INPUT", type=Path, help="a request on each line")

    command = add("bench", CLIENTS["bench"][0], "[WORKLOAD ...] [options]")
    command.add_argument("workloads", metavar="WORKLOAD", nargs="*", help=WORKLOADS_HELP)
    command = add("bench plot", "compare saved runs in a picture", "FILE ... [--output PICTURE]")
    command.add_argument("files", metavar="FILE", nargs="+", type=Path, help="from bench --json")
    add_flags(command, PlotOptions)
    command = add("bench kernels", "time each kernel beside its torch or cuDNN peer", "[options]")
    kernels.add_arguments(command)
    return parser


def main() -> None:
    words = sys.argv[1:]
    if words[:2] in (["bench", "plot"], ["bench", "kernels"]):  # commands, and not workloads
        words[:2] = [" ".join(words[:2])]
    start_logging("kvrelay")
    try:
        is_service = bool(words) and words[0] in SERVICES
        _run_command(_start_service(words) if is_service else _parse_line(words))
    except StartupError as error:
        logger.error("error: %s", error)
        sys.exit(STARTUP_FAILED)
    except KeyboardInterrupt:  # a service that has started handles its own
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`; an ordinary exit would flush, and fail again
        os._exit(128 + signal.SIGPIPE)


def _parse_line(words: list[str]) -> argparse.Namespace:
    """For `batch`, the words after `--` are the flags of the server that it starts."""
    end = words.index("--") if words[:1] == ["batch"] and "--" in words else len(words)
    return make_parser().parse_args(words[:end], argparse.Namespace(serve_flags=words[end + 1 :]))


def parse_service_line(words: list[str]) -> argparse.Namespace:
    switches = [name for kind in SERVICES[words[0]][1] for name in switch_names(kind)]
    return parse_service(make_parser(), words, switches, os.environ)


def _start_service(words: list[str]) -> argparse.Namespace:
    args = parse_service_line(words)
    logs = read_options(ClusterOptions, args, os.environ, ["log_level", "log_format"])
    start_logging(
        "kvrelay" if args.command == "serve" else args.command, logs.log_level, logs.log_format
    )
    if logs.log_format == "json":
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
    for note in args.notes:
        logger.warning("%s", note)
    begin_loading()
    return args


def _run_command(args: argparse.Namespace) -> None:
    def read(options: type[O]) -> O:
        return read_options(options, args, os.environ, COMMANDS[args.command][1].get(options, ()))

    def read_engine() -> EngineOptions:
        if is_given(EngineOptions, "page_size", args, os.environ):
            return read(EngineOptions)
        return replace(read(EngineOptions), page_size=BY_DEVICE)

    match args.command:
        case "secret":
            write_secret(args.file)
        case "check":
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
            if not check(read(EngineOptions), read(CheckOptions)):
                sys.exit(CHECK_FAILED)
        case "chat":
            chat(read(RemoteOptions), read(ChatOptions))
        case "batch":
            options, server = read(BatchOptions), read(RemoteOptions)
            has_url = is_given(RemoteOptions, "url", args, os.environ)
            if batch(args.input, options, server, args.serve_flags, has_url=has_url):
                sys.exit(REQUESTS_FAILED)
        case "bench":
            server, shape, requests = read(RemoteOptions), read(Shape), read(RequestOptions)
            run = asyncio.run(
                bench(args.workloads, server, shape, requests, read(Limits), read(OutputOptions))
            )
            if any(result.failed for result in run.results):
                sys.exit(REQUESTS_FAILED)
        case "bench plot":
            plot(args.files, Path(read_options(PlotOptions, args, os.environ).output))
        case "bench kernels":
            kernels.run(args)
        case "serve":
            serve(
                args.model,
                read(ClusterOptions),
                read(GatewayOptions),
                read_engine(),
                read(DecodeOptions),
            )
        case "gateway":
            from kvrelay_cli.commands.roles import run_gateway_role  # Only roles load Redis.

            run_gateway_role(
                args.model, read(JoinOptions), read(ClusterOptions), read(GatewayOptions)
            )
        case role:
            from kvrelay_cli.commands.roles import run_worker_role

            run_worker_role(
                role,
                args.model,
                read(JoinOptions),
                read(ClusterOptions),
                read(ListenOptions),
                read_engine(),
                read(DecodeOptions),
                read(GatewayOptions).max_model_len,
            )
