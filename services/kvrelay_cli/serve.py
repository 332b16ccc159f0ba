"""`kvrelay serve`: finds the model, plans the processes, and says when they are ready."""

import asyncio
import json
import os
import shlex
import socket

from kvrelay.engine.memory import GpuShare
from kvrelay.engine.spec import WorkerSpec
from kvrelay.heap import end_loading
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions, GatewayOptions
from kvrelay.protocol.addresses import bind, join_address
from kvrelay.protocol.auth import Credentials
from kvrelay.protocol.messages import Role
from kvrelay_cli.child import Launch
from kvrelay_cli.models import prepare_draft, prepare_model
from kvrelay_cli.process import allow_many_connections, settle_policy
from kvrelay_cli.secret import new_secret
from kvrelay_cli.supervisor import Supervisor
from kvrelay_gateway.spec import GatewaySpec

# Decode holds every running sequence's KV; prefill holds a prompt only until it is handed off.
POOL_WEIGHTS: dict[Role, int] = {"prefill": 1, "decode": 3}
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(
    model: str,
    cluster: ClusterOptions,
    gateway: GatewayOptions,
    engine: EngineOptions,
    decode: DecodeOptions | None = None,
) -> None:
    gateway, decode = settle_policy(gateway), decode or DecodeOptions()
    credentials = Credentials(new_secret())  # keeps out the host's other users
    allow_many_connections()
    with (
        bind(gateway.host, gateway.port) as http,
        socket.create_server(("127.0.0.1", 0)) as registry,
    ):
        with_weights = engine.load_format != "dummy"
        folder, config = prepare_model(model, gateway.max_model_len, with_weights=with_weights)
        draft = prepare_draft(decode, config, with_weights=with_weights)
        name = gateway.served_model_name or model
        directory = f"tcp://127.0.0.1:{registry.getsockname()[1]}"
        ready_reader, ready_writer = os.pipe()
        spec = GatewaySpec(
            name=name,
            folder=folder,
            model=config,
            options=gateway,
            cluster=cluster,
            credentials=credentials,
            http_fd=http.fileno(),
            directory_fd=registry.fileno(),
            ready_fd=ready_writer,
        )
        launches = [Launch("gateway", spec, directory)]
        for role, count in _workers(cluster).items():
            share = gpu_share(cluster, role)
            worker = WorkerSpec(
                role=role,
                folder=folder,
                model=config,
                options=engine,
                gpu_share=share,
                cluster=cluster,
                credentials=credentials,
                decode=decode,
                draft=draft,
            )
            launches += [Launch(f"{role}-{index}", worker, directory) for index in range(count)]

        banner = _banner(_url(http), name, needs_key=bool(gateway.api_key))
        supervisor = Supervisor(
            launches, cluster.drain_timeout_seconds, cluster.hang_timeout_seconds
        )
        end_loading()
        asyncio.run(supervisor.run(ready_reader, banner))


def gpu_share(cluster: ClusterOptions, role: Role) -> GpuShare:
    workers = _workers(cluster)
    total = sum(POOL_WEIGHTS[each] * count for each, count in workers.items())
    return GpuShare(sum(workers.values()), POOL_WEIGHTS[role] / total)


def _workers(cluster: ClusterOptions) -> dict[Role, int]:
    return {"prefill": cluster.prefill, "decode": cluster.decode}


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{join_address(LOOPBACK_OF.get(host, host), port)}"


def _banner(url: str, name: str, needs_key: bool) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    key = ' -H "Authorization: Bearer $API_KEY"' if needs_key else ""
    return (
        f"\nServing {name} at {url}\n\n"
        f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(body)}\n"
    )
