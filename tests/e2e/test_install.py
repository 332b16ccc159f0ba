"""The package as users get it, run from another folder."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.models import prompt
from tests.support.server import Server, tokens_of


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_serves(source, llama, tmp_path, pytestconfig):
    checkout, root = tmp_path / "checkout", pytestconfig.rootpath
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=root).splitlines():
        if (root / name).is_file():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, checkout / name)
    pip, offline = (sys.executable, "-m", "pip", "--quiet"), ("--no-deps", "--no-build-isolation")
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("kvrelay-*.whl")
    else:
        git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            run(*git, *command)
        requirement = f"git+{checkout.as_uri()}"

    # Borrows this environment's libraries. Its editable kvrelay is a .pth, which is not followed.
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/python", *pip[1:], "install", *offline, "--ignore-installed", requirement)
    shutil.rmtree(checkout)

    location = run(home / "bin/python", "-c", "import kvrelay; print(kvrelay.__file__)", cwd=home)
    assert location.startswith(str(site))
    # Not even root can write to the git install's home, so it has nowhere to cache the kernels.
    env = {"HOME": "/proc/self", "XDG_CACHE_HOME": ""} if source == "git" else {}
    with Server(llama.folder, command=[home / "bin/kvrelay"], cwd=tmp_path, env=env) as server:
        assert tokens_of(server.complete(prompt(300), 8)) == llama.greedy(prompt(300), 8)
        assert server.log.count("cpu kernels") == 2
