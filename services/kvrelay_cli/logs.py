"""One log format for the launcher and its children, which share a terminal."""

import logging

STARTUP_FAILED = 2  # a process that exits with this has already said why


def start_logging(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name:9} %(message)s", datefmt="%H:%M:%S")
    for package in ("kvrelay", "kvrelay_cli", "kvrelay_gateway"):
        logging.getLogger(package).setLevel(logging.INFO)
