import json
import random
import subprocess
import sys


def test_on_a_replayed_trace_routing_nears_the_best_hit_rate_and_round_robin_does_not(
    tmp_path, pytestconfig
):
    rng, histories, lines = random.Random(0), [[0] for _ in range(100)], []
    for second in range(500):
        (blocks := rng.choice(histories)).extend(rng.randrange(1, 2**31) for _ in range(2))
        lengths = {"input_length": 512 * len(blocks), "output_length": rng.randrange(1, 200)}
        lines.append(json.dumps({"timestamp": 1000 * second, "hash_ids": blocks} | lengths))
    (trace := tmp_path / "trace.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")

    command = [sys.executable, "-m", "benchmarks.replay_trace", trace, "--workers", "32"]
    table = subprocess.check_output([*command, "--page-size", "256"], cwd=pytestconfig.rootpath)
    rows = [line.split(" | ") for line in table.decode().splitlines()[-2:]]
    share_of_best = {row[1]: int(row[2].partition("(")[2].rstrip("%)")) for row in rows}
    assert 97 <= share_of_best["kvrelay"] <= 100
    assert share_of_best["round-robin"] < 60
