"""Programs that were written against release 0.1.0 keep working."""

import inspect
import subprocess
import sys
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from kvrelay_compat.names import MOVED, REST
from tests.support.models import FIRST_FAMILIES, prompt


def released():
    module = None
    for line in Path(__file__).with_name("released_names.txt").read_text().splitlines():
        if line.startswith("  "):
            name, is_callable, arguments = line.strip().removesuffix(")").partition("(")
            yield module, name, [*filter(None, arguments.split(", "))] if is_callable else None
        elif not line.startswith("#"):
            import_module(module := line)


def check_calls(function, arguments):
    """With only what was required, with everything by name, and with all that can be in order."""
    if "/" in arguments:  # those before it were never taken by name
        first = arguments[: arguments.index("/")]
        function, arguments = partial(function, *first), arguments[len(first) + 1 :]
    names = [each.rstrip("=") for each in arguments]
    signature = inspect.signature(function)
    in_order = names[: names.index("*")] if "*" in names else names
    by_name = {name: name for name in names if name != "*"}
    signature.bind(**{name: name for name in by_name if f"{name}=" not in arguments})
    rest = {name: name for name in by_name.keys() - in_order}
    assert signature.bind(*in_order, **rest) == signature.bind(**by_name)


def test_every_released_name_imports_and_takes_its_arguments():
    broken, names = [], list(released())
    for module, name, arguments in names:
        try:
            found = attrgetter(name)(import_module(module))
            if arguments is not None:
                check_calls(found, arguments)
        except (AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{module}:{name}: {error!r:.150}")
    assert len(names) > 800
    assert not broken, "\n".join(broken)


def test_every_row_of_the_table_leads_somewhere():
    for old, row in MOVED.items():
        module = import_module(old)
        for name, target in row.items():
            assert import_module(target) if name == REST else getattr(module, name) is not None
        assert not hasattr(module, "absent")


def test_an_old_name_needs_no_other_import_first():
    program = "from kvrelay_kernels import twins; from kvrelay.radix.names import *; page_names"
    subprocess.run([sys.executable, "-c", f"{program}, twins.sample"], check=True)


@pytest.mark.parametrize(
    "family", [each for each in FIRST_FAMILIES if each != "mistral-layer-types"]
)
def test_the_decoder_that_flags_drive_still_equals_transformers(tiny, family):
    from kvrelay.models.config import read_config
    from kvrelay.models.decoder import Decoder
    from kvrelay.models.weights import Checkpoint

    from kvrelay_kernels import twins
    from kvrelay_kernels.batch import Span, pack_step

    folder, tokens = Path(tiny(family).folder), prompt(48)
    config = read_config(folder)
    model = Decoder(config, Checkpoint(folder, torch.device("cpu"), torch.float32), twins)
    packed, layout = pack_step([Span(tokens, 0, range(3))], 16, config.group_size)
    pool = torch.zeros(len(config.windows), 2, 3, 16, config.num_kv_heads, config.head_dim)
    hidden = model.forward(layout.view(torch.from_numpy(packed)), pool, kv_only=False)
    expected = tiny(family).logprobs(tokens)
    torch.testing.assert_close(model.logits(hidden).log_softmax(1), expected, atol=1e-4, rtol=0)
