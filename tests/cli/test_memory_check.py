from pathlib import Path

import pytest
from msgspec.structs import replace

from kvrelay import cgroups
from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.options import ClusterOptions, EngineOptions
from kvrelay_cli.launcher import memory_check
from tests.support.engines import make_spec

CPU = EngineOptions(device="cpu")


@pytest.fixture(
    params=[("0::/pod/app", "pod/memory.max"), ("5:memory:/", "memory/memory.limit_in_bytes")]
)
def limit(request, tmp_path, monkeypatch):
    """The file that holds the container's limit, under each version of cgroups."""
    own, name = request.param
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / name).parent.mkdir()
    return tmp_path / name


def test_caches_are_sized_from_a_containers_limit_or_refused(llama, limit):
    spec = replace(make_spec(llama.folder), options=CPU)
    spec = replace(spec, model=replace(spec.model, num_layers=200))
    limit.write_text(f"{2**30}\n")
    (host,) = memory_check.plan_memory(spec)
    assert 0 < sum(plan.pool_bytes for plan in host.workers.values()) < 2**28
    for asked in ({"max_total_tokens": 12_000}, {"host_cache_gb": 0.6}, {"host_cache_gb": 10}):
        with pytest.raises(StartupError, match=r"there are 1\.0|the host's 1\.0 GiB"):
            memory_check.plan_memory(replace(spec, options=replace(CPU, **asked)))


def test_a_containers_limit_counts_every_copy_of_the_weights(llama, limit):
    config = replace(read_model_info(Path(llama.folder)), dtype="bfloat16", intermediate_size=4096)
    limit.write_text(f"{config.weight_bytes(2) * 3 // 2}\n")
    memory_check.check_room(config, CPU, workers=2)
    unshared = replace(
        make_spec(llama.folder), model=config, cluster=ClusterOptions(share_memory=False)
    )
    memory_check.plan_memory(replace(unshared, options=replace(CPU, quantization="int4")))
    with pytest.raises(StartupError, match=r"too little memory.*2 worker.*--share-memory"):
        memory_check.plan_memory(unshared)
    limit.write_text("max\n")
    memory_check.plan_memory(unshared)


def test_a_pool_larger_than_the_host_is_refused(llama):
    config = replace(read_model_info(Path(llama.folder)), num_layers=64)
    with pytest.raises(StartupError, match="fewer --max-total-tokens"):
        memory_check.check_room(config, replace(CPU, max_total_tokens=2**31 - 1), workers=1)
