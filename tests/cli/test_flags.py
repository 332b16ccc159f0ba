import re
import shlex
import subprocess
import sys

import pytest

from kvrelay.errors import StartupError
from kvrelay.options import EngineOptions, GatewayOptions
from kvrelay_cli.commands.bench.options import Shape
from kvrelay_cli.commands.bench.workloads import make_plans
from kvrelay_cli.flags import read_options
from kvrelay_cli.main import SERVICES, make_parser

FLAG = re.compile(r"--[a-z][a-z-]+[a-z]\b(?!-)")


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


@pytest.fixture
def flags_of_help(capsys):
    def flags(*commands):
        for command in commands:
            with pytest.raises(SystemExit):
                make_parser().parse_args([command, "--help"])
        return set(FLAG.findall(capsys.readouterr().out))

    return flags


@pytest.fixture
def manual(pytestconfig):
    """A page, or the part of it from one heading to the next of that rank."""

    def read(page, heading=None):
        text = (pytestconfig.rootpath / "docs" / page).read_text()
        return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text

    return read


@pytest.mark.parametrize(
    ("commands", "place"),
    [
        (SERVICES, ["configuration.md"]),
        (["chat"], ["clients.md", "`kvrelay chat`"]),
        (["batch"], ["batch.md", "Flags"]),
        (["bench", "bench plot"], ["benchmarking.md"]),
    ],
)
def test_the_manual_lists_exactly_the_flags_of_help(flags_of_help, manual, commands, place):
    assert set(FLAG.findall(manual(*place))) | {"--help"} == flags_of_help(*commands)


def test_every_bench_command_in_the_manual_can_be_planned(manual, tmp_path, monkeypatch):
    line = '{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [0]}'
    (tmp_path / "conversation_trace.jsonl").write_text(line)
    page = manual("benchmarking.md").replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"(?m)^kvrelay bench\b(?! plot| kernels)(.*)", page)
    assert len(commands) > 10
    for command in commands:
        args = make_parser().parse_args(["bench", *shlex.split(command, comments=True)])
        assert make_plans(args.workloads, read_options(Shape, args, {}), 0)


def test_the_migration_guide_sends_people_to_flags_and_metrics_that_exist(flags_of_help, manual):
    def our_column(heading):
        rows = [row for row in manual("migrating.md", heading).splitlines() if row[:1] == "|"]
        return " ".join(row.split("|")[3] for row in rows)

    assert set() < set(FLAG.findall(our_column("Flags"))) <= flags_of_help(*SERVICES)
    assert set() < set(FLAG.findall(our_column("Benchmarks"))) <= flags_of_help("bench")
    metrics = set(re.findall(r"`kvrelay_(\w+)", our_column("Metrics")))
    assert set() < metrics <= set(re.findall(r"`(\w+)", manual("observability.md", "Metrics")))


def test_the_command_starts_without_torch_or_matplotlib():
    check = "import sys, kvrelay_cli.main; assert not {'torch', 'matplotlib'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
