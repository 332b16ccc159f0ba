"""Reads the command line and runs the command."""

import argparse
import logging
import os
import signal
import sys

from msgspec import Struct

from kvrelay import __version__
from kvrelay.errors import StartupError
from kvrelay.heap import begin_loading
from kvrelay.options import (
    ClusterOptions,
    DecodeOptions,
    EngineOptions,
    GatewayOptions,
    JoinOptions,
    ListenOptions,
)
from kvrelay_cli.flags import O, add_flags, read_options
from kvrelay_cli.logs import STARTUP_FAILED, start_logging
from kvrelay_cli.roles import run_gateway_role, run_worker_role
from kvrelay_cli.secret import write_secret
from kvrelay_cli.serve import serve

logger = logging.getLogger(__name__)

# Each command's options, and which of their fields if it does not take them all.
Flags = dict[type[Struct], tuple[str, ...] | None]
_TIMEOUTS = "drain_timeout_seconds", "heartbeat_timeout_seconds"
_WORKER: Flags = {
    JoinOptions: None,
    ListenOptions: None,
    EngineOptions: None,
    GatewayOptions: ("max_model_len",),
    ClusterOptions: (*_TIMEOUTS, "hang_timeout_seconds"),
}
SERVICES: dict[str, tuple[str, Flags]] = {
    "serve": (
        "run a gateway with prefill and decode workers, and restart any that dies",
        {ClusterOptions: None, GatewayOptions: None, EngineOptions: None, DecodeOptions: None},
    ),
    "gateway": (
        "run one gateway of a cluster",
        {JoinOptions: None, GatewayOptions: None, ClusterOptions: _TIMEOUTS},
    ),
    "prefill": ("run one prefill worker of a cluster", _WORKER),
    "decode": ("run one decode worker of a cluster", _WORKER | {DecodeOptions: None}),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvrelay", description="An LLM inference server.")
    parser.add_argument("--version", action="version", version=f"kvrelay {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (purpose, flags) in SERVICES.items():
        command = commands.add_parser(
            name,
            help=purpose,
            usage=f"kvrelay {name} MODEL{' --redis-url URL' * (JoinOptions in flags)} [options]",
            description=f"{purpose.capitalize()}.",
            epilog="Each flag can also be set as KVRELAY_<FLAG>, as in KVRELAY_PORT=9000.",
            allow_abbrev=False,
        )
        command.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
        for options, only in flags.items():
            add_flags(command, options, only)
    purpose = "write a random cluster secret to FILE, unless it exists"
    command = commands.add_parser("secret", help=purpose, description=purpose)
    command.add_argument("file", metavar="FILE")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    begin_loading()
    start_logging("kvrelay" if args.command in ("serve", "secret") else args.command)
    try:
        _run_command(args)
    except StartupError as error:
        logger.error("error: %s", error)
        sys.exit(STARTUP_FAILED)
    except KeyboardInterrupt:  # before any service has started
        sys.exit(128 + signal.SIGINT)


def _run_command(args: argparse.Namespace) -> None:
    def read(options: type[O]) -> O:
        return read_options(options, args, os.environ, SERVICES[args.command][1].get(options, ()))

    match args.command:
        case "secret":
            write_secret(args.file)
        case "serve":
            serve(
                args.model,
                read(ClusterOptions),
                read(GatewayOptions),
                read(EngineOptions),
                read(DecodeOptions),
            )
        case "gateway":
            run_gateway_role(
                args.model, read(JoinOptions), read(ClusterOptions), read(GatewayOptions)
            )
        case role:
            run_worker_role(
                role,
                args.model,
                read(JoinOptions),
                read(ClusterOptions),
                read(ListenOptions),
                read(EngineOptions),
                read(DecodeOptions),
                read(GatewayOptions).max_model_len,
            )
