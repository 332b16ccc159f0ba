"""`kvrelay gateway`, `prefill` and `decode`: one service in this process, found through Redis."""

import asyncio
import logging
import os
import secrets
import signal
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from kvrelay.config.worker import WorkerSpec
from kvrelay.directory.redis import RedisDirectory
from kvrelay.net.addresses import bind
from kvrelay.net.auth import Credentials
from kvrelay.options import (
    ClusterOptions,
    DecodeOptions,
    EngineOptions,
    GatewayOptions,
    JoinOptions,
    ListenOptions,
)
from kvrelay.protocol.messages import HubOrigin, Role
from kvrelay.tokenizer import import_transformers_without_torch
from kvrelay.weights.hub import commit_of, is_folder
from kvrelay.weights.peft import fetch_adapters
from kvrelay_cli.commands.secret import read_credentials
from kvrelay_cli.launcher.listen_address import place, redis_host
from kvrelay_cli.launcher.models import prepare_model, prepare_worker
from kvrelay_cli.launcher.process import (
    ENVIRONMENT,
    allow_many_connections,
    run_and_exit,
    run_service,
    settle_policy,
)
from kvrelay_gateway.spec import GatewaySpec

logger = logging.getLogger(__name__)


def run_gateway_role(
    model: str, join: JoinOptions, cluster: ClusterOptions, options: GatewayOptions
) -> NoReturn:
    _prepare_process()
    redis_host(join.redis_url)
    credentials, options = read_credentials(join), settle_policy(options)
    http = bind(options.host, options.port)
    cluster = fetch_adapters(cluster)
    import_transformers_without_torch()
    revision = _revision_to_fetch(model, cluster, join, credentials, lambda _: True)
    folder, config = prepare_model(
        model,
        options.max_model_len,
        with_weights=False,
        revision=revision,
        hf_overrides=cluster.hf_overrides,
        model_impl=cluster.model_impl,
    )
    spec = GatewaySpec(
        name=options.served_model_name or model,
        folder=folder,
        model=config,
        options=options,
        cluster=replace(cluster, prefill=0, decode=1),  # all that it needs to be ready
        credentials=credentials,
        redis_url=join.redis_url,
        http_fd=http.detach(),
    )
    _run("gateway", spec, join)


def run_worker_role(
    role: Role,
    model: str,
    join: JoinOptions,
    cluster: ClusterOptions,
    listen: ListenOptions,
    options: EngineOptions,
    decode: DecodeOptions,
    max_model_len: int | None,
) -> NoReturn:
    _prepare_process()
    credentials = read_credentials(join)
    listen = place(listen, redis_host(join.redis_url), has_secret=bool(credentials.secret))
    bind(listen.host or "", listen.port).close()  # a mistake shows before a long download
    cluster = fetch_adapters(cluster)
    label = options.weight_version
    revision = _revision_to_fetch(model, cluster, join, credentials, lambda its: its == label)
    is_prefill = int(role == "prefill")
    if is_prefill and decode.speculative not in (None, "mtp"):
        logger.warning("--speculative is not needed: a prefill worker takes part only in mtp")
        decode = DecodeOptions()
    alone = replace(cluster, prefill=is_prefill, decode=1 - is_prefill, revision=revision)
    spec = prepare_worker(role, model, max_model_len, options, decode, alone)
    commit = commit_of(model, spec.folder)
    origin = HubOrigin(model, cluster.revision, label, commit) if commit else None
    # `alone` only sized the memory. Other ranks decode the spec, and would refuse its counts.
    spec = replace(spec, cluster=cluster, listen=listen, credentials=credentials, origin=origin)
    # In containers, the pid and even the host name repeat from one worker to the next.
    _run(f"{role}-{secrets.token_hex(4)}", spec, join)


def _revision_to_fetch(
    model: str,
    cluster: ClusterOptions,
    join: JoinOptions,
    credentials: Credentials,
    is_same_version: Callable[[str | None], bool],
) -> str | None:
    """A branch may have moved since the cluster began, so the eldest worker's commit is taken."""
    assert join.redis_url is not None
    directory = RedisDirectory(join.redis_url, credentials)
    workers = [] if is_folder(model) else asyncio.run(directory.workers())
    for worker in sorted(workers, key=lambda each: each.started_at):
        origin = worker.origin
        is_same = origin and (origin.model, origin.revision) == (model, cluster.revision)
        if origin and is_same and is_same_version(origin.version):
            logger.info("using commit %s of %s, as %s does", origin.commit, model, worker.id)
            return origin.commit
    return cluster.revision


def _prepare_process() -> None:
    # There is nothing to drain yet. As a container's first process, it would ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    os.environ.update(ENVIRONMENT | os.environ)
    allow_many_connections()


def _run(name: str, spec: GatewaySpec | WorkerSpec, join: JoinOptions) -> NoReturn:
    assert join.redis_url is not None
    run_and_exit(run_service(name, spec, RedisDirectory(join.redis_url, spec.credentials)))
