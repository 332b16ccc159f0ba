"""Compiles the C sources for this machine's processor, and caches the library."""

import ctypes
import fcntl
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
# Multiplies and adds are fused only where the source says so, which keeps each sum's bits fixed.
FLAGS = (
    *("-std=gnu11", "-O3", "-shared", "-fPIC", "-pthread"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
)


class BuildError(Exception):
    """The kernels cannot be built here. The message is one line, and names the cause."""


def compiler() -> list[str]:
    """Returns the command that `CC` gives, or else the first usual compiler on the PATH."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CC names {chosen[0]}, which is missing" if chosen else "no C compiler found")


def compiler_version() -> str:
    return _run([*compiler(), "--version"]).partition("\n")[0]


def processor_features() -> list[str]:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, features = line.partition(":")
        if name.strip() in ("flags", "Features"):
            return features.split()
    return []


def native_flags() -> list[str]:
    # A compiler that is older than the processor takes it for one without bfloat16.
    return ["-march=native", *["-mavx512bf16"] * ("avx512_bf16" in processor_features())]


def compile_library(target: Path, flags: Sequence[str]) -> None:
    sources = map(str, sorted(SOURCES.glob("*.c")))
    _run([*compiler(), *FLAGS, *flags, *sources, "-o", str(target), "-lm"])


def load_library(flags: Sequence[str]) -> ctypes.CDLL:
    """Compiles only if the cache has no library of these sources, flags, compiler and processor."""
    digest = sha256(
        repr((compiler(), compiler_version(), FLAGS, flags, processor_features())).encode()
    )
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvrelay")  # noqa: PTH111
    try:
        return _load_from(cache / name, flags)
    except OSError:  # the cache is read-only, or its file system forbids running code
        pass
    try:
        with tempfile.TemporaryDirectory(prefix="kvrelay-") as folder:
            return _load_from(Path(folder, name), flags)
    except OSError as error:
        raise BuildError(f"neither {cache} nor TMPDIR can hold the library: {error}") from error


def _load_from(library: Path, flags: Sequence[str]) -> ctypes.CDLL:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # workers start together, and only one need compile
            if not library.exists():
                compile_library(unfinished := library.with_suffix(".partial"), flags)
                unfinished.rename(library)
    return ctypes.CDLL(str(library))


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"status {result.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}")
    return result.stdout
