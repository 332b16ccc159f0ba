"""`kvrelay serve`: finds the model, plans the processes, and says when they are ready."""

import asyncio
import json
import logging
import os
import resource
import shlex
import socket
from contextlib import suppress

from msgspec.structs import replace

from kvrelay.engine.memory import GpuShare
from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig, read_config
from kvrelay.models.files import fetch_model
from kvrelay.options import ClusterOptions, EngineOptions, GatewayOptions
from kvrelay.protocol.messages import Role
from kvrelay_cli.child import Launch
from kvrelay_cli.supervisor import Supervisor
from kvrelay_gateway.spec import GatewaySpec

logger = logging.getLogger(__name__)

# Decode holds every running sequence's KV; prefill holds a prompt only until it is handed off.
POOL_WEIGHTS: dict[Role, int] = {"prefill": 1, "decode": 3}
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(
    model: str, cluster: ClusterOptions, gateway: GatewayOptions, engine: EngineOptions
) -> None:
    if gateway.scheduling_policy == "lpm" and not gateway.enable_prefix_caching:
        logger.warning("prefix caching is off, so the scheduling policy is fcfs and not lpm")
        gateway = replace(gateway, scheduling_policy="fcfs")
    _allow_many_connections()
    with (
        _bind(gateway.host, gateway.port) as http,
        socket.create_server(("127.0.0.1", 0)) as registry,
    ):
        folder, config = _prepare_model(model, gateway, engine)
        name = gateway.served_model_name or model
        directory = f"tcp://127.0.0.1:{registry.getsockname()[1]}"
        ready_reader, ready_writer = os.pipe()
        spec = GatewaySpec(
            name=name,
            folder=folder,
            model=config,
            options=gateway,
            cluster=cluster,
            http_fd=http.fileno(),
            directory_fd=registry.fileno(),
            ready_fd=ready_writer,
        )
        launches = [Launch("gateway", spec, directory)]
        for role, count in _workers(cluster).items():
            share = gpu_share(cluster, role)
            worker = WorkerSpec(
                role=role, folder=folder, model=config, options=engine, gpu_share=share
            )
            launches += [Launch(f"{role}-{index}", worker, directory) for index in range(count)]

        banner = _banner(_url(http), name, needs_key=bool(gateway.api_key))
        supervisor = Supervisor(launches, cluster.drain_timeout_seconds)
        asyncio.run(supervisor.run(ready_reader, banner))


def gpu_share(cluster: ClusterOptions, role: Role) -> GpuShare:
    workers = _workers(cluster)
    total = sum(POOL_WEIGHTS[each] * count for each, count in workers.items())
    return GpuShare(sum(workers.values()), POOL_WEIGHTS[role] / total)


def _workers(cluster: ClusterOptions) -> dict[Role, int]:
    return {"prefill": cluster.prefill, "decode": cluster.decode}


def _prepare_model(
    model: str, gateway: GatewayOptions, engine: EngineOptions
) -> tuple[str, ModelConfig]:
    """The config comes first, so that an unsupported model costs no download of weights."""
    folder = fetch_model(model, with_weights=False)
    logger.info("reading the config")
    config = read_config(folder)
    if (length := gateway.max_model_len or config.context_length) > config.context_length:
        raise StartupError(
            f"--max-model-len {length} is more than the model's {config.context_length} positions"
        )
    if engine.load_format != "dummy":
        folder = fetch_model(model, with_weights=True)
    return str(folder), replace(config, context_length=length)


def _allow_many_connections() -> None:
    """Every waiting request holds a socket, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _bind(host: str, port: int) -> socket.socket:
    """Fails now if the port is taken. Only the gateway listens, once it can answer."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise StartupError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host"
        ) from error
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = LOOPBACK_OF.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _banner(url: str, name: str, needs_key: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    key = ' -H "Authorization: Bearer $API_KEY"' if needs_key else ""
    return (
        f"\nServing {name} at {url}\n\n"
        f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(body)}\n"
    )
