"""Runs each file of `gpu` tests in a process of its own.

    python -m tests.gpu.run [--fake] [PYTEST_ARGUMENT ...]

After an illegal address every CUDA call in a process fails, so in one process a single fault would
fail all the tests that follow it. `--fake` runs them on the fake device.
"""

import os
import subprocess
import sys
import tempfile

from tests.support import fake_cuda

PYTEST = sys.executable, "-m", "pytest", "-m", "gpu"
HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


def tests_by_file(arguments, env):
    listing = subprocess.run(
        [*PYTEST, *arguments, "--collect-only", "--verbosity=-1"],
        env=env,
        capture_output=True,
        text=True,
    )
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    files = {}
    for line in listing.stdout.partition("\n\n")[0].splitlines():
        files.setdefault(line.partition("::")[0], []).append(line)
    return files


def run(arguments, env):
    """Returns the files that failed or crashed."""
    options = [each for each in arguments if not os.path.exists(each.partition("::")[0])]  # noqa: PTH110
    return [
        file
        for file, tests in tests_by_file(arguments, env).items()
        if subprocess.run([*PYTEST, *options, *tests], env=env).returncode
    ]


def main():
    arguments, env = sys.argv[1:], dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        if "--fake" in arguments:
            arguments.remove("--fake")
            arguments.append("--ignore=tests/kernels")  # the fake device has no Triton kernels
            env |= fake_cuda.environment(folder)
        elif subprocess.run([sys.executable, "-c", HAS_GPU]).returncode:
            sys.exit("torch finds no GPU, so every test would be skipped; see `kvrelay check`")
        failed = run(arguments, env)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
