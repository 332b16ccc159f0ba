"""Reads the command line and runs the command."""

import argparse
import logging
import os
import signal
import sys

from kvrelay import __version__
from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions, EngineOptions, GatewayOptions
from kvrelay_cli.flags import add_flags, read_options
from kvrelay_cli.logs import STARTUP_FAILED, start_logging
from kvrelay_cli.serve import serve

logger = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvrelay", description="An LLM inference server.")
    parser.add_argument("--version", action="version", version=f"kvrelay {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "serve",
        help="run a gateway with prefill and decode workers",
        usage="kvrelay serve MODEL [options]",
        description="Runs a gateway with prefill and decode workers, and restarts any that dies.",
        epilog="Each flag can also be set as KVRELAY_<FLAG>, as in KVRELAY_PORT=9000.",
        allow_abbrev=False,
    )
    command.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    for options in (ClusterOptions, GatewayOptions, EngineOptions):
        add_flags(command, options)
    return parser


def main() -> None:
    args = make_parser().parse_args()
    start_logging("kvrelay")
    try:
        serve(
            args.model,
            read_options(ClusterOptions, args, os.environ),
            read_options(GatewayOptions, args, os.environ),
            read_options(EngineOptions, args, os.environ),
        )
    except StartupError as error:
        logger.error("error: %s", error)
        sys.exit(STARTUP_FAILED)
    except KeyboardInterrupt:  # before any child has started
        sys.exit(128 + signal.SIGINT)
