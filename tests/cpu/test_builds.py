"""The kernels as other machines build them, and what happens where they cannot be built."""

import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvrelay.errors import StartupError
from kvrelay.worker.startup import choose_hardware
from kvrelay_kernels import cpu
from kvrelay_kernels.batch import Span
from kvrelay_kernels.cpu import build, library
from tests.support.engines import Pair, make_runner, make_spec
from tests.support.models import prompt

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror"]
AVX2 = ["-mavx2", "-mfma"]
EMULATED_AVX512 = [
    *(*AVX2, "-O1", "-Wno-psabi", "-D__AVX512F__", "-D__AVX512BF16__"),
    f"-I{HERE / 'avx512'}",
]
needs_avx2 = pytest.mark.skipif("avx2" not in build.processor_features(), reason="needs AVX2")


def run_the_ops_tests(flags, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", HERE / "test_ops.py"],
        env=os.environ | environment | {"TEST_CFLAGS": shlex.join(flags)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [build.native_flags(), pytest.param(AVX2, marks=needs_avx2)], ids=["native", "avx2"]
)
def test_ops_under_address_sanitizer(flags):
    runtime = subprocess.check_output([*build.compiler(), "-print-file-name=libasan.so"], text=True)
    run_the_ops_tests(
        [*flags, *STRICT, "-O1", "-fsanitize=address"],
        # The sanitizer finds C++'s exceptions only in a library that is loaded before it starts.
        LD_PRELOAD=f"{runtime.strip()} libstdc++.so.6",
        ASAN_OPTIONS="detect_leaks=0",
        PYTEST_ADDOPTS="--capture=no",  # or its report would end with the process
    )


@pytest.mark.slow
@needs_avx2
def test_ops_on_emulated_avx512_with_bfloat16():
    run_the_ops_tests(EMULATED_AVX512)


@pytest.mark.slow
@needs_avx2
def test_float32_has_the_same_bits_on_any_width_of_vector(tiny, monkeypatch):
    def logits():
        runner = make_runner(tiny("qwen3-moe").folder)
        return runner.model.logits(runner.run([Span(prompt(600), 0, range(38))]))

    native, wide = logits(), library.load(EMULATED_AVX512)
    monkeypatch.setattr("kvrelay_kernels.cpu.library._built", lambda: wide)
    assert wide.instructions() == b"AVX-512 with bfloat16"
    assert torch.equal(logits(), native)


@pytest.mark.slow
@needs_avx2
@pytest.mark.parametrize(
    ("flags", "marker"),
    [(["-mavx512f", "-mavx512bf16"], b"AVX-512 with bfloat16"), ([], b"128-bit vectors")],
)
def test_other_instruction_sets_compile_with_no_warning(flags, marker, tmp_path):
    build.compile_library(tmp_path / "kernels.so", [*flags, *STRICT, "-O1"])
    assert marker in (tmp_path / "kernels.so").read_bytes()


@needs_avx2
@pytest.mark.parametrize("flags", [["-mavx512f", "-mavx512bf16"], AVX2, []], ids=str)
def test_the_source_of_each_instruction_set_has_no_warning(flags):
    sources = build.SOURCES.glob("*.c")
    subprocess.run(
        [*build.compiler(), *build.FLAGS, *flags, *STRICT, "-fsyntax-only", *sources], check=True
    )


@pytest.fixture
def one_source(tmp_path, monkeypatch):
    """Stands in for the kernels, which take seconds to compile."""
    source = tmp_path / "csrc/answer.c"
    source.parent.mkdir()
    source.write_text("int answer(void) { return 1; }")
    monkeypatch.setattr(build, "SOURCES", source.parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache with spaces"))
    return source


def test_the_library_is_cached_until_its_source_or_processor_changes(one_source, monkeypatch):
    def libraries():
        return {each: each.stat().st_ino for each in one_source.parent.parent.rglob("*.so")}

    assert build.load_library([]).answer() == 1
    first = libraries()
    assert (build.load_library([]).answer(), libraries()) == (1, first)
    one_source.write_text("int answer(void) { return 2; }")
    assert build.load_library([]).answer() == 2
    monkeypatch.setattr(build, "processor_features", lambda: ["another"])
    build.load_library([])
    assert len(libraries()) == 3


def test_a_cache_that_cannot_be_written_is_done_without(one_source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(one_source))  # a file, which stops root too
    assert build.load_library([]).answer() == 1


def test_a_compilers_error_is_one_line(one_source):
    one_source.write_text("#include <absent.h>")
    with pytest.raises(build.BuildError, match=r"^\S+ failed: [^\n]*absent.h[^\n]*$"):
        build.load_library([])


def test_with_no_compiler_torchs_ops_serve(llama, monkeypatch, caplog):
    monkeypatch.setenv("CC", "absent-cc")
    monkeypatch.setattr(cpu, "native", library._built.__wrapped__)
    assert choose_hardware(make_spec(llama.folder)).backend == "torch"
    assert caplog.messages == [
        "using torch's slower ops: CC names absent-cc, which is missing; "
        "install gcc or clang, or set CC"
    ]
    pair = Pair(llama.folder)
    assert pair.tokens(pair.generate(prompt(40), 6, hand_off=True)) == llama.greedy(prompt(40), 6)
    with pytest.raises(StartupError, match="cannot build the CPU kernels: CC names absent-cc"):
        make_runner(llama.folder, kernels="cpu")


@pytest.mark.parametrize(
    ("instructions", "dtype", "is_said"),
    [
        ("AVX-512 with bfloat16", "auto", True),
        ("AVX-512 with bfloat16", "float32", False),
        ("AVX2", "auto", False),
    ],
)
def test_start_up_says_where_bfloat16_is_faster(
    llama, instructions, dtype, is_said, monkeypatch, caplog
):
    monkeypatch.setattr(cpu, "instructions", lambda: instructions)
    with caplog.at_level(logging.INFO):
        assert make_runner(llama.folder, dtype=dtype).model.dtype == torch.float32
    assert ("--dtype bfloat16" in caplog.text) == is_said
