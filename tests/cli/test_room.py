from pathlib import Path

import pytest
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.models.config import read_config
from kvrelay.options import EngineOptions
from kvrelay_cli import room

CPU = EngineOptions(device="cpu")


def test_a_containers_limit_counts_every_workers_weights(llama, tmp_path, monkeypatch):
    config = replace(read_config(Path(llama.folder)), dtype="bfloat16", intermediate_size=4096)
    monkeypatch.setattr(room, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text(f"{config.weight_bytes(2) * 3 // 2}\n")
    room.check_room(config, CPU, workers=1)
    room.check_room(config, replace(CPU, quantization="int4"), workers=2)
    with pytest.raises(StartupError, match=r"too little memory.*2 worker.*--prefill 0"):
        room.check_room(config, CPU, workers=2)
    limit.write_text("max\n")
    room.check_room(config, CPU, workers=2)


def test_a_pool_larger_than_the_host_is_refused(llama):
    config = replace(read_config(Path(llama.folder)), windows=(None,) * 64)
    with pytest.raises(StartupError, match="fewer --max-total-tokens"):
        room.check_room(config, replace(CPU, max_total_tokens=2**31 - 1), workers=1)
