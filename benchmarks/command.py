"""Runs the real command, through Ray to parquet."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.peers import Measurement


def run_shardgen(model: str, rows: pa.Table, *overrides: str) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder) / "rows.parquet", Path(folder) / "out"
        pq.write_table(rows, source)
        command = ["generate", "--model", model, "--input", str(source), "--output", str(output)]
        settings = ["model.dtype=float32", "cluster.gpus_per_actor=0", *overrides]
        subprocess.run([sys.executable, "-m", "shardgen", *command, *settings], stdout=sys.stderr, check=True)
        summary = json.loads((output / "_summary.json").read_text())
        memory = max(actor["peak_memory_bytes"] for actor in summary["actors"])
        return Measurement(summary["generation_seconds"], pq.read_table(output)["generated_tokens"].to_pylist(), memory)
