"""`kvrelay gateway`, `prefill` and `decode`: one service in this process, found through Redis."""

import os
import secrets
import signal
from typing import NoReturn

from msgspec.structs import replace

from kvrelay.config.worker import WorkerSpec
from kvrelay.directory.redis import RedisDirectory
from kvrelay.net.addresses import bind
from kvrelay.options import (
    ClusterOptions,
    DecodeOptions,
    EngineOptions,
    GatewayOptions,
    JoinOptions,
    ListenOptions,
)
from kvrelay.protocol.messages import Role
from kvrelay.tokenizer import import_transformers_without_torch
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


def run_gateway_role(
    model: str, join: JoinOptions, cluster: ClusterOptions, options: GatewayOptions
) -> NoReturn:
    _prepare_process()
    redis_host(join.redis_url)
    credentials, options = read_credentials(join), settle_policy(options)
    http = bind(options.host, options.port)
    import_transformers_without_torch()
    folder, config = prepare_model(model, options.max_model_len, with_weights=False)
    spec = GatewaySpec(
        name=options.served_model_name or model,
        folder=folder,
        model=config,
        options=options,
        cluster=replace(cluster, prefill=0, decode=1),  # all that it needs to be ready
        credentials=credentials,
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
    spec = prepare_worker(role, model, max_model_len, options, decode)
    spec = replace(spec, cluster=cluster, listen=listen, credentials=credentials)
    # In containers, the pid and even the host name repeat from one worker to the next.
    _run(f"{role}-{secrets.token_hex(4)}", spec, join)


def _prepare_process() -> None:
    # There is nothing to drain yet. As a container's first process, it would ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    os.environ.update(ENVIRONMENT | os.environ)
    allow_many_connections()


def _run(name: str, spec: GatewaySpec | WorkerSpec, join: JoinOptions) -> NoReturn:
    assert join.redis_url is not None
    run_and_exit(run_service(name, spec, RedisDirectory(join.redis_url, spec.credentials)))
