import re
import subprocess
import sys

import pytest

from kvrelay.errors import StartupError
from kvrelay.options import EngineOptions, GatewayOptions
from kvrelay_cli.flags import read_options
from kvrelay_cli.main import SERVICES, make_parser


def read(flags="", kind=GatewayOptions, **variables):
    args = make_parser().parse_args(["serve", "model", *flags.split()])
    return read_options(kind, args, {f"KVRELAY_{name}": text for name, text in variables.items()})


def test_a_flag_wins_over_its_variable_and_aliases_work_in_both():
    assert read() == GatewayOptions()
    assert read(PORT="9000", CONTEXT_LENGTH="64") == GatewayOptions(port=9000, max_model_len=64)
    assert read("--port 1 --schedule-policy fcfs", PORT="9000") == GatewayOptions(
        port=1, scheduling_policy="fcfs"
    )
    assert read("--api-key a --api-key 12", API_KEY="c").api_key == ("a", "12")
    assert read(API_KEY="a, b").api_key == ("a", "b")
    assert read("--served-model-name null").served_model_name == "null"


@pytest.mark.parametrize(
    ("flags", "variables", "is_on"),
    [
        ("--no-enable-prefix-caching", {}, False),
        ("--disable-radix-attention --disable-radix-cache", {}, False),
        ("--enable-radix-attention", {"DISABLE_RADIX_CACHE": "1"}, True),
        ("", {"DISABLE_RADIX_CACHE": "true"}, False),
        ("", {"DISABLE_RADIX_CACHE": "0"}, True),
        ("", {"ENABLE_PREFIX_CACHING": "Off"}, False),
        ("", {"ENABLE_PREFIX_CACHING": ""}, True),
    ],
)
def test_switches(flags, variables, is_on):
    assert read(flags, **variables).enable_prefix_caching is is_on


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--enable-prefix-caching --disable-radix-cache", {}, "contradict"),
        ("--max-model-len 5 --context-length 6", {}, "--max-model-len and --context-length"),
        ("--port 70000", {}, "--port '70000'"),
        ("--max-overtake-seconds nan", {}, "--max-overtake-seconds"),
        ("--scheduling-policy best", {}, r"lpm\|fcfs\|priority"),
        ("", {"PORT": "tcp://service:8000"}, "KVRELAY_PORT 'tcp://.*enableServiceLinks"),
        ("", {"ENABLE_PREFIX_CACHING": "maybe"}, "KVRELAY_ENABLE_PREFIX_CACHING"),
        ("", {"API_KEY": "a,,b"}, "KVRELAY_API_KEY"),
    ],
)
def test_a_bad_setting_is_named(flags, variables, message):
    with pytest.raises(StartupError, match=message):
        read(flags, **variables)


def test_numbers_are_checked_against_their_limits():
    assert read("--gpu-memory-fraction .5", EngineOptions).gpu_memory_fraction == 0.5
    with pytest.raises(StartupError, match="--page-size"):
        read("--page-size 0", EngineOptions)


def test_the_manual_lists_exactly_the_flags_of_help(pytestconfig):
    commands = [[sys.executable, "-m", "kvrelay_cli", name, "-h"] for name in SERVICES]
    help = "".join(subprocess.check_output(command, text=True) for command in commands)
    manual = (pytestconfig.rootpath / "docs/configuration.md").read_text()
    flags = re.compile(r"--[a-z][a-z-]+[a-z]\b(?!-)")
    assert set(flags.findall(manual)) == set(flags.findall(help))


def test_the_command_starts_without_torch():
    check = "import sys, kvrelay_cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
