"""The hit rates of a hybrid model and of one with full attention. Prints a Markdown table.

python -m benchmarks.snapshots

The model is random and small. As in Qwen3.6-27B, a snapshot is as large as 2,400 tokens of its KV.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import transformers

import kvrelay
from kvrelay.models.registry import read_model_info
from kvrelay.options import EngineOptions
from kvrelay.worker.memory import pooled_bytes, token_bytes

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = [(workload, prefix) for workload in ("prefix", "multi-turn") for prefix in (300, 4096)]


def save_model(folder: Path, recurrent: str) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": len(tokenizer)}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    shape |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "num_hidden_layers": 4}
    layers = {"layer_types": [recurrent] * 3 + ["full_attention"], "model_type": "qwen3_5_text"}
    (folder / "config.json").write_text(json.dumps(shape | layers))
    return folder


def hit_rates(folder: Path, pool_tokens: int) -> list[float]:
    rates, saved = [], folder / "run.json"
    with kvrelay.Runtime(folder, load_format="dummy", max_total_tokens=pool_tokens) as server:
        for workload, prefix in CASES:
            flags = "--url", server.url, "--prefix-tokens", str(prefix), "--json", str(saved)
            command = sys.executable, "-m", "kvrelay_cli", "bench", workload, *flags
            subprocess.run(command, check=True, capture_output=True)
            rates.append(json.loads(saved.read_text())["results"][0]["hit_rate"])
            saved.unlink()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-total-tokens", type=int, default=65_536)
    pool_tokens = parser.parse_args().max_total_tokens
    with tempfile.TemporaryDirectory() as scratch:
        full = save_model(Path(scratch, "full"), "full_attention")
        hybrid = save_model(Path(scratch, "hybrid"), "linear_attention")
        columns = [hit_rates(full, pool_tokens), hit_rates(hybrid, pool_tokens)]
        with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).with_name("chunk_ends"))):
            columns.append(hit_rates(hybrid, pool_tokens))
        config = read_model_info(hybrid)

    print("| Workload | Prefix | Full attention | Hybrid | Hybrid, chunk ends only |")
    print("|---|---|---|---|---|")
    for (workload, prefix), best, *others in zip(CASES, *columns, strict=True):
        cells = " | ".join(f"{each:.1%} ({each / best:.0%})" for each in others)
        print(f"| `{workload}` | {prefix:,} | {best:.1%} | {cells} |")
    for name, size in (("16-bit", 2), ("float32", 4)):
        kv, whole = (each(config, EngineOptions(), size) for each in (token_bytes, pooled_bytes))
        print(f"With {name} KV, states take {1 - kv / whole:.0%} of the pools.")


if __name__ == "__main__":
    main()
