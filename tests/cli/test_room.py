from pathlib import Path

import pytest
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.models.config import read_config
from kvrelay.options import ClusterOptions, EngineOptions
from kvrelay_cli import room
from tests.support.engines import make_spec

CPU = EngineOptions(device="cpu")


def test_a_containers_limit_counts_every_copy_of_the_weights(llama, tmp_path, monkeypatch):
    config = replace(read_config(Path(llama.folder)), dtype="bfloat16", intermediate_size=4096)
    monkeypatch.setattr(room, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text(f"{config.weight_bytes(2) * 3 // 2}\n")
    room.check_room(config, CPU, workers=2)
    unshared = replace(
        make_spec(llama.folder), model=config, cluster=ClusterOptions(share_memory=False)
    )
    room.plan_memory(replace(unshared, options=replace(CPU, quantization="int4")))
    with pytest.raises(StartupError, match=r"too little memory.*2 worker.*--share-memory"):
        room.plan_memory(unshared)
    limit.write_text("max\n")
    room.plan_memory(unshared)


def test_a_pool_larger_than_the_host_is_refused(llama):
    config = replace(read_config(Path(llama.folder)), windows=(None,) * 64)
    with pytest.raises(StartupError, match="fewer --max-total-tokens"):
        room.check_room(config, replace(CPU, max_total_tokens=2**31 - 1), workers=1)
