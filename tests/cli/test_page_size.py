import os
import sys

import pytest

from kvrelay_cli import main
from kvrelay_cli.commands import roles, serve
from kvrelay_cli.launcher import models


class PreparedError(Exception):
    pass


@pytest.mark.parametrize("command", ["serve --port 0", "decode --redis-url redis://127.0.0.1"])
@pytest.mark.parametrize(
    ("gpus", "flags", "variables", "page_size"),
    [
        ([], "", {}, 16),
        (["0"], "", {}, 64),
        (["0"], "--page-size 16", {}, 16),
        (["0"], "", {"KVRELAY_PAGE_SIZE": "16"}, 16),
    ],
)
def test_pages_are_larger_on_a_gpu_unless_their_size_is_given(
    llama, monkeypatch, command, gpus, flags, variables, page_size
):
    def prepare_and_stop(*arguments):
        raise PreparedError(models.prepare_worker(*arguments).options.page_size)

    monkeypatch.setattr(models, "visible_gpus", lambda _: gpus)
    for module in (serve, roles):
        monkeypatch.setattr(module, "prepare_worker", prepare_and_stop)
    monkeypatch.setattr(roles, "_prepare_process", lambda: None)
    monkeypatch.setattr(main, "begin_loading", lambda: None)
    monkeypatch.setattr(main, "start_logging", lambda *_: None)
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(sys, "argv", ["kvrelay", *command.split(), llama.folder, *flags.split()])
    with pytest.raises(PreparedError, match=f"^{page_size}$"):
        main.main()
