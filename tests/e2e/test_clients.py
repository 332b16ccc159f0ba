"""The examples of docs/clients.md as they are written, on real clients and a real model."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.models import SMOL
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason="see the end of docs/clients.md")


@pytest.fixture(scope="module")
def smol():
    with Server(SMOL) as server:
        yield server


@pytest.fixture
def run_example(smol, pytestconfig, tmp_path):
    """Runs the block that holds `words`, and returns what it prints."""
    page = (pytestconfig.rootpath / "docs/clients.md").read_text()
    blocks = re.findall(r"```(\w+)\n(.*?)\n```", page, re.DOTALL)
    (tmp_path / "examples").symlink_to(pytestconfig.rootpath / "examples")
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "KVRELAY_URL": smol.url,
        "OPENAI_BASE_URL": f"{smol.url}/v1",
        "OPENAI_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it would download one
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
    }

    def run(words, more=""):
        ((language, code),) = [each for each in blocks if words in each[1]]
        code = code.replace("http://127.0.0.1:8000", smol.url) + more
        command = [sys.executable if language == "python" else "sh", "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True)

    return run


def test_chat(run_example, tmp_path):
    run_example("| kvrelay chat")
    assert "name is Ada" in (tmp_path / "replies.txt").read_text().splitlines()[-1]


def test_openai(run_example):
    streamed, *_, parsed = run_example("from openai").splitlines()
    assert "Paris" in streamed and parsed == " city='Paris'"


def test_anthropic(run_example):
    assert "Paris" in run_example("from anthropic")


@needs("agents")
def test_the_agents_sdk(run_example):
    asked, *answer = run_example("from agents").splitlines()
    assert asked == "asked for Paris" and any(answer)


@needs("pydantic_ai")
def test_pydantic_ai(run_example):
    assert run_example("from pydantic_ai").endswith("Capital(city='Paris')\n")


@needs("litellm")
def test_litellm(run_example):
    too_long = """
try:
    litellm.completion(f"openai/{reply.model}", [{"role": "user", "content": "a " * 9999}])
except litellm.ContextWindowExceededError:
    print("too long")"""
    arguments, *_, last = run_example("import litellm", too_long).splitlines()
    assert (json.loads(arguments), last) == ({"city": "Paris"}, "too long")


@needs("langchain_openai")
def test_langchain(run_example):
    streamed, *_, parsed, calls = run_example("from langchain_openai").splitlines()
    assert "Paris" in streamed and parsed == " city='Paris'"
    assert calls.startswith("[{'name': 'Weather', 'args': {'city': 'Paris'}")


@needs("lm_eval")
def test_lm_eval_scores_as_its_own_transformers_back_end_does(run_example, tmp_path):
    def evaluate(back_end):
        print(run_example(f"--model {back_end}", f" --log_samples --output_path {back_end}"))
        (results,) = (tmp_path / back_end).glob("*/results_*.json")
        files = sorted((tmp_path / back_end).glob("*/samples_*.jsonl"))
        samples = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        answers = [value for each in samples for value in values(each["resps"])]
        scores = {
            (task, metric): value
            for task, row in json.loads(results.read_text())["results"].items()
            for metric, value in row.items()
            if isinstance(value, float)
        }
        return scores, answers

    def values(logged):
        """lm-eval logs numbers as text."""
        if isinstance(logged, list):
            return [value for each in logged for value in values(each)]
        return [float(logged) if re.fullmatch(r"-\d[\d.e-]*", str(logged)) else logged]

    (scores, answers), (hf_scores, hf_answers) = evaluate("local-completions"), evaluate("hf")
    assert len(scores) == 8 and len(answers) == 12 * (3 * 2 + 1 + 1)
    assert scores == pytest.approx(hf_scores, rel=1e-4)
    assert answers == pytest.approx(hf_answers, abs=1e-3)
