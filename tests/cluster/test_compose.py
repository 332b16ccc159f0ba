"""The compose files as Compose reads them, and their very commands run as processes."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

from tests.support.server import wait_for
from tests.support.tools import RedisServer, free_port, tool

ROLES = ("gateway", "prefill", "decode")


@pytest.fixture
def services(pytestconfig, tmp_path):
    def read(*files, dot_env=""):
        (tmp_path / ".env").write_text(dot_env)
        chosen = [each for file in files for each in ("-f", pytestconfig.rootpath / file)]
        command = [tool("docker-compose"), "--project-directory", tmp_path, *chosen, "config"]
        result = subprocess.run([*command, "--format", "json"], capture_output=True, env={})
        assert (result.returncode, result.stderr) == (0, b"")
        return json.loads(result.stdout)["services"]

    return read


def test_only_the_gateway_is_published_and_nothing_stops_scaling(services):
    services = services("compose.yaml")
    published = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert list(published) == ["gateway"]
    assert [(port["host_ip"], port["published"]) for port in published["gateway"]] == [
        ("127.0.0.1", "8000")
    ]
    for name in (*ROLES, "redis"):
        assert "healthcheck" in services[name]
        assert not {"container_name", "deploy"} & set(services[name])


def test_the_gpu_file_gives_each_worker_a_share_of_a_card(services):
    services = services("compose.yaml", "compose.gpu.yaml")
    workers = [services[role] for role in ROLES[1:]]
    assert sum(float(each["environment"]["KVRELAY_GPU_MEMORY_FRACTION"]) for each in workers) < 1
    for worker in workers:
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["0"]
        assert "KVRELAY_CLUSTER_SECRET_FILE" in worker["environment"]


@pytest.mark.parametrize(("dot_env", "gap"), [("", "44"), ("KVRELAY_TOKEN_GAP_MS=0", "0")])
def test_the_gpu_file_paces_decode(services, dot_env, gap):
    decode = services("compose.yaml", "compose.gpu.yaml", dot_env=dot_env)["decode"]
    assert decode["environment"]["KVRELAY_TOKEN_GAP_MS"] == gap


@pytest.mark.slow
def test_the_commands_and_environment_stream_a_reply(services, llama, tmp_path):
    services = services("compose.yaml", dot_env=f"MODEL={llama.folder}\nKVRELAY_API_KEY=key\n")
    ports = {name: free_port() for name in services}
    (tmp_path / "secret").mkdir()
    redis = RedisServer(*services["redis"]["command"][1:])

    def on_this_host(name, text):
        """What Docker would keep apart: volumes, host names and each container's network."""
        for inside, outside in {
            "/secret/": f"{tmp_path}/secret/",
            "redis:6379": f"127.0.0.1:{redis.port}",
            "0.0.0.0": "127.0.0.1",
        }.items():
            text = text.replace(inside, outside)
        return re.sub(r"\b8000\b", str(ports[name]), text)

    def start(name, command, **options):
        environment = services[name].get("environment", {})
        environment = {key: on_this_host(name, value) for key, value in environment.items()}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = [on_this_host(name, word) for word in command]
        return subprocess.Popen(command, env=environment, cwd=tmp_path, **options)

    def is_healthy(name):
        assert processes[name].poll() is None
        check = services[name]["healthcheck"]["test"][1:]
        return start(name, check, stderr=subprocess.DEVNULL).wait() == 0

    assert start("secret", services["secret"]["command"]).wait() == 0
    with redis.start(), ExitStack() as stack:
        processes = {name: start(name, services[name]["command"]) for name in ROLES}
        for process in processes.values():
            stack.callback(process.kill)
        for name in ROLES:
            wait_for(lambda name=name: is_healthy(name), f"{name} to be healthy")

        client = openai.OpenAI(base_url=f"http://127.0.0.1:{ports['gateway']}/v1", api_key="key")
        messages = [{"role": "user", "content": "Zebra? " * 40}]
        prompt = llama.tokenizer.apply_chat_template(messages, add_generation_prompt=True)

        def reply_if_handed_off():
            extra = {
                "ignore_eos": True,
                "return_token_ids": True,
                "cache_salt": os.urandom(8).hex(),
            }
            settings = {"max_tokens": 8, "temperature": 0, "stream": True, "extra_body": extra}
            chunks = list(
                client.chat.completions.create(model=llama.folder, messages=messages, **settings)
            )
            return chunks[-1].stats["prefill_worker"] and chunks

        chunks = wait_for(reply_if_handed_off, "the gateway to meet the prefill worker")
        tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
        assert tokens == llama.greedy(prompt["input_ids"], 8)
        for process in processes.values():
            process.terminate()
        assert [process.wait(60) for process in processes.values()] == [0, 0, 0]
