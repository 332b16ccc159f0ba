from pathlib import Path

import pytest
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from kvrelay.options import ClusterOptions, EngineOptions
from kvrelay_cli.launcher import memory_check
from tests.support.engines import make_spec

CPU = EngineOptions(device="cpu")


def test_a_containers_limit_counts_every_copy_of_the_weights(llama, tmp_path, monkeypatch):
    config = replace(read_model_info(Path(llama.folder)), dtype="bfloat16", intermediate_size=4096)
    monkeypatch.setattr(memory_check, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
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
