"""The file that holds a cluster's secret."""

import logging
import os
import secrets
import tempfile
from codecs import BOM_UTF8
from pathlib import Path

from kvrelay.errors import StartupError
from kvrelay.net.auth import Credentials
from kvrelay.options import JoinOptions

logger = logging.getLogger(__name__)

MIN_STRONG_BYTES = 16
MAX_BYTES = 4096


def new_secret() -> bytes:
    return secrets.token_hex(32).encode()


def write_secret(file: str) -> None:
    """Leaves a file that exists as it is, so it can run at every start."""
    path = Path(file).expanduser()
    if path.is_file():
        logger.info("keeping the secret in %s", path)
        return
    try:
        # Linked into place when complete, so nobody reads half of it and nothing is overwritten.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(new_secret() + b"\n")
            os.fsync(draft.fileno())
            path.hardlink_to(draft.name)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error
    logger.info("wrote a new secret to %s", path)


def read_credentials(options: JoinOptions) -> Credentials:
    if options.cluster_secret_file is None:
        if options.cluster_encryption:
            raise StartupError("--cluster-encryption needs --cluster-secret-file")
        return Credentials()
    where = f"--cluster-secret-file {options.cluster_secret_file}"
    try:
        with Path(options.cluster_secret_file).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartupError(
            f"{where}: {error.strerror}; `kvrelay secret FILE` writes one"
        ) from error
    # Copies that were saved by different editors are still the same secret.
    secret = content.removeprefix(BOM_UTF8).strip()
    if not secret or len(content) > MAX_BYTES:
        raise StartupError(f"{where} must hold from 1 to {MAX_BYTES} bytes")
    if len(secret) < MIN_STRONG_BYTES:
        logger.warning(
            "%s is short enough to guess; `kvrelay secret FILE` writes a long one", where
        )
    return Credentials(secret, options.cluster_encryption)
