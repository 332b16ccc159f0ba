"""Lines that people paste from vLLM's and SGLang's manuals, and --config files."""

import shlex

import pytest

from kvrelay.errors import StartupError
from kvrelay_cli import other_servers
from kvrelay_cli.flags import read_options
from kvrelay_cli.main import SERVICES, make_parser, parse_service_line


def read(line, **variables):
    """Returns the model, every option that is not its default, and the flags that got a note."""
    args, changed = parse_service_line(["serve", *shlex.split(line)]), {}
    for kind in SERVICES["serve"][1]:
        options, defaults = read_options(kind, args, variables), kind()
        values = {name: getattr(options, name) for name in kind.__struct_fields__}
        changed |= {name: each for name, each in values.items() if each != getattr(defaults, name)}
    return args.model, changed, [note.split()[0] for note in args.notes]


@pytest.mark.parametrize(
    ("line", "options", "notes"),
    [
        (
            "M --dtype half --max-model-len 8k --gpu-memory-utilization 0.8 -tp 2 --enforce-eager",
            {"dtype": "float16", "max_model_len": 8000, "gpu_memory_fraction": 0.8}
            | {"tensor_parallel_size": 2, "cuda_graphs": False},
            [],
        ),
        (
            "M --served-model-name a b c --api-key k l --trust-remote-code --max_model_len=32K",
            {"served_model_name": "a", "model_alias": ("b", "c"), "api_key": ("k", "l")}
            | {"max_model_len": 32768},
            ["--trust-remote-code"],
        ),
        ("--served-model-name a --api-key k M", {"served_model_name": "a", "api_key": ("k",)}, []),
        (
            "--model-path M --mem-fraction-static .7 --tp 4 --dp 2 --log-level WARNING "
            "--attention-backend fa3 --chunked-prefill-size -1 --disable-cuda-graph",
            {"gpu_memory_fraction": 0.7, "tensor_parallel_size": 4, "decode": 2}
            | {"log_level": "warning", "cuda_graphs": False},
            ["--dp", "--attention-backend", "--chunked-prefill-size"],
        ),
        (
            "--model M -q awq_marlin --kv-cache-dtype fp8_e4m3 --swap-space 16 -pp 1 "
            "--block-size 32",
            {"kv_cache_dtype": "fp8", "page_size": 32},
            ["--quantization", "--swap-space", "--pipeline-parallel-size"],
        ),
        (
            """M --speculative-config '{"method": "ngram", "num_speculative_tokens": 5}' """
            """--limit-mm-per-prompt '{"image": 4}' --revision v1.0 --enable-auto-tool-choice""",
            {"speculative": "ngram", "speculative_tokens": 5, "max_images": 4, "revision": "v1.0"},
            ["--enable-auto-tool-choice"],
        ),
    ],
)
def test_a_pasted_line_works(line, options, notes):
    assert read(line) == ("M", options, notes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --pipeline-parallel-size 2", "use --tensor-parallel-size"),
        ("M --cpu-offload-gb 10", "--cpu-offload-gb is not supported; use --quantization"),
        ("M --speculative-algorithm EAGLE3", "EAGLE3 is not supported; use --speculative"),
        ("M --speculative-config [1]", "must be a JSON object"),
        ("M --model-path N", "contradict"),
        ("M --config /no/such.yaml", "/no/such.yaml: No such file"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_use(line, message):
    with pytest.raises(StartupError, match=message):
        read(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_flags_and_wins_over_variables(tmp_path, encoding):
    lines = [
        *("# Café", "model: M", "port: 1", "host: 0.0.0.0", "max_model_len: 8K"),
        *("enforce-eager: true", "enable-prefix-caching: false", "trust-remote-code: false"),
        *("served-model-name:", "  - a", "  - b", "api-key: 1234", "quantization:"),
    ]
    (path := tmp_path / "config.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    model, options, notes = read(f"--config {path} --port 2", KVRELAY_HOST="::")
    assert (model, notes) == ("M", [])
    assert options == {
        "port": 2,
        "host": "0.0.0.0",
        "max_model_len": 8192,
        "cuda_graphs": False,
        "enable_prefix_caching": False,
        "served_model_name": "a",
        "model_alias": ("b",),
        "api_key": ("1234",),
    }


@pytest.mark.parametrize("text", ["api-key: [hunter2", "- hunter2"])
def test_a_bad_config_file_is_named_and_not_quoted(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(StartupError, match=r"config\.yaml") as error:
        read(f"M --config {path}")
    assert "hunter2" not in str(error.value)


def test_no_flag_of_ours_is_taken_for_another_servers(capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args(["serve", "--help"])
    ours = set(capsys.readouterr().out.replace(",", " ").split())
    tables = "NEEDLESS_SWITCHES", "NEEDLESS_SETTINGS", "UNSUPPORTED"
    assert not ours & {name for table in tables for name in getattr(other_servers, table)}
