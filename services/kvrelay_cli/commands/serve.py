"""`kvrelay serve`: finds the model, plans the processes, and says when they are ready."""

import asyncio
import json
import logging
import os
import shlex
import socket
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kvrelay.config.worker import WorkerSpec
from kvrelay.files import temporary_file
from kvrelay.heap import end_loading
from kvrelay.logs import Formatter
from kvrelay.net.addresses import LOOPBACK, bind, join_address
from kvrelay.net.auth import Credentials
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions, GatewayOptions
from kvrelay.sharing.broker import DescriptorBroker
from kvrelay.tokenizer import TokenizerInfo, import_transformers_without_torch, load_tokenizer
from kvrelay.weights.peft import fetch_adapters
from kvrelay_cli.commands.secret import new_secret
from kvrelay_cli.launcher.child import Launch
from kvrelay_cli.launcher.gpu_assignment import assign_gpus, visible_gpus
from kvrelay_cli.launcher.memory_check import format_plan, plan_memory
from kvrelay_cli.launcher.models import describe_worker, has_chat_template, prepare_worker
from kvrelay_cli.launcher.process import allow_many_connections, settle_policy
from kvrelay_cli.launcher.supervisor import Supervisor
from kvrelay_gateway.spec import GatewaySpec

LOOPBACK_OF = {"0.0.0.0": LOOPBACK, "::": "::1"}


def serve(
    model: str,
    cluster: ClusterOptions,
    gateway: GatewayOptions,
    engine: EngineOptions,
    decode: DecodeOptions | None = None,
) -> None:
    gateway, decode = settle_policy(gateway), decode or DecodeOptions()
    if cluster.dry_run:
        _print_plan(
            describe_worker("decode", model, gateway.max_model_len, engine, decode, cluster)
        )
        return
    cluster = fetch_adapters(cluster)
    credentials = Credentials(new_secret())  # keeps out the host's other users
    allow_many_connections()
    with (
        bind(gateway.host, gateway.port) as http,
        socket.create_server((LOOPBACK, 0)) as registry,
    ):
        import_transformers_without_torch()
        worker = prepare_worker("decode", model, gateway.max_model_len, engine, decode, cluster)
        info = TokenizerInfo.of(load_tokenizer(Path(worker.folder)), worker.model)
        tokenizer = temporary_file(msgspec.json.encode(info))
        worker = replace(worker, credentials=credentials, tokenizer_fd=tokenizer.fileno())
        name = gateway.served_model_name or model
        directory = f"tcp://{LOOPBACK}:{registry.getsockname()[1]}"
        ready_reader, ready_writer = os.pipe()
        spec = GatewaySpec(
            name=name,
            folder=worker.folder,
            model=worker.model,
            options=gateway,
            cluster=cluster,
            credentials=credentials,
            http_fd=http.fileno(),
            directory_fd=registry.fileno(),
            ready_fd=ready_writer,
        )
        launches = [Launch("gateway", spec, directory)]
        assignments = assign_gpus(cluster, visible_gpus(engine), engine.tensor_parallel_size)
        broker = DescriptorBroker() if cluster.share_memory and sys.platform == "linux" else None
        for assignment in assignments:
            assigned = replace(
                worker,
                role=assignment.role,
                gpu_share=assignment.share,
                keeper=broker.address if broker and assignment.share.workers > 1 else None,
            )
            launches.append(Launch(assignment.name, assigned, directory, assignment.environment))

        banner = _banner(_url(http), name, worker, needs_key=bool(gateway.api_key))
        if cluster.log_format == "json":
            ready = {"msg": f"Serving {name} at {_url(http)} (ready)", "levelname": "INFO"}
            banner = Formatter("kvrelay", "json").format(logging.makeLogRecord(ready))
        supervisor = Supervisor(
            launches, cluster.drain_timeout_seconds, cluster.hang_timeout_seconds, broker
        )
        end_loading()
        asyncio.run(supervisor.run(ready_reader, banner))


def _print_plan(worker: WorkerSpec) -> None:
    devices = plan_memory(worker)
    # A worker makes these checks as it starts. They import torch, which a real launcher avoids.
    from kvrelay.worker.startup import check_options, choose_hardware

    check_options(worker)
    _, dtype, kernels = choose_hardware(worker)
    print(f"{dtype}, {kernels} kernels, pages of {worker.options.page_size} tokens")
    print(format_plan(devices))
    plans = {name: plan for device in devices for name, plan in device.workers.items()}
    longest = max(plan.pool_tokens for name, plan in plans.items() if name.startswith("decode"))
    longest = min(longest, worker.model.context_length)
    print(f"A prompt and its reply can have up to {longest:,} tokens.")
    if worker.model.image_token is not None:
        print("The vision tower is measured as it loads, and on a GPU comes out of the pools.")


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{join_address(LOOPBACK_OF.get(host, host), port)}"


def _banner(url: str, name: str, worker: WorkerSpec, *, needs_key: bool) -> str:
    ask: dict[str, object]
    limit = {} if worker.model.embedding else {"max_tokens": 64}
    if worker.model.embedding:
        path, ask = "embeddings", {"input": "Hello!"}
        advice = "It is an embedding model:"
    elif has_chat_template(Path(worker.folder)):
        path, ask = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
        advice = f"Open that in a browser, run `kvrelay chat --url {url}`, or:"
    else:
        path, ask = "completions", {"prompt": "Once upon a time"}
        advice = "The model has no chat template, so it only continues a prompt:"
    key = ' -H "Authorization: Bearer $API_KEY"' if needs_key else ""
    return (
        f"\nServing {name} at {url}\n{advice}\n\n"
        f"curl {url}/v1/{path} -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(ask | limit))}\n"
    )
