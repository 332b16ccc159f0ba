"""During a rollout, workers run several versions of the weights, and no job spans two of them."""

from collections.abc import Iterable
from typing import NamedTuple

from kvrelay.protocol.messages import Fingerprint
from kvrelay_gateway.scheduling.workers import WorkerView


class Version(NamedTuple):
    """It lists the ready workers that run one version."""

    decodes: list[WorkerView]
    prefills: list[WorkerView]


def ready_versions(workers: Iterable[WorkerView]) -> dict[Fingerprint | None, Version]:
    """Returns those that have a decode worker, the newest first.

    A version is as old as its eldest decode worker, so all gateways rank them alike.
    """
    versions: dict[Fingerprint | None, Version] = {}
    for worker in workers:
        if worker.is_ready:
            if not (version := versions.get(worker.status.fingerprint)):
                version = versions[worker.status.fingerprint] = Version([], [])
            (version.decodes if worker.info.role == "decode" else version.prefills).append(worker)
    able = [each for each in versions.items() if each[1].decodes]
    if len(able) > 1:
        able.sort(key=lambda each: -min(worker.info.started_at for worker in each[1].decodes))
    return dict(able)
