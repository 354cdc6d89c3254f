"""Embeddings, beside sentence-transformers at its best batch size: `python -m benchmarks.embeddings --help`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from benchmarks.workloads import read_rows

PEER = Path(__file__).parent / "peers" / "sentence.py"


def main(
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    banking77: Annotated[
        str, typer.Option(help="A folder with the data set's files, or a Hub name.")
    ] = "mteb/banking77",
    gsm8k: Annotated[str, typer.Option(help="The same.")] = "openai/gsm8k",
    backend: Annotated[list[str] | None, typer.Option(help="The peer's: torch, onnx or openvino.")] = None,
    peer_python: Annotated[str, typer.Option(help="A Python with those back ends.")] = sys.executable,
    scale: Annotated[float, typer.Option(help="The share of each test set to use.")] = 1,
    repeats: int = 3,
) -> None:
    """On the CPU, engines in turn. All times include tokenizing, and leave out loading. Run it on an idle machine."""
    data = {
        "Banking77": [row["text"] for row in read_rows(banking77, "test")],
        "GSM8K": [row["question"] for row in read_rows(gsm8k, "test", "main")],
    }
    print("| Texts | Engine | Seconds | Over ours | Largest difference |\n| --- | --- | --- | --- | --- |")
    for name, texts in data.items():
        texts = list(dict.fromkeys(texts[: round(len(texts) * scale)]))  # we would compute equal rows once
        seconds: dict[str, list[float]] = {}
        vectors, batch_sizes = {}, dict.fromkeys(backend or ["torch"], 0)
        for _ in range(repeats):
            taken, vectors["shardgen"] = _ours(model, texts)
            seconds.setdefault("shardgen", []).append(taken)
            for peer, size in batch_sizes.items():
                taken, batch_sizes[peer], vectors[peer] = _theirs(peer_python, model, peer, size, texts)
                seconds.setdefault(peer, []).append(taken)
        for engine, times in seconds.items():
            label = engine if engine == "shardgen" else f"{engine}, batch {batch_sizes[engine]}"
            ratio, difference = median(times) / median(seconds["shardgen"]), abs(vectors[engine] - vectors["shardgen"])
            print(f"| {name}, {len(texts):,} | {label} | {median(times):.2f} | {ratio:.2f} | {difference.max():.1g} |")


def _ours(model: str, texts: list[str]) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        source, job, output = (Path(folder, name) for name in ("rows.parquet", "job.json", "out"))
        pq.write_table(pa.table({"prompt": texts}), source)
        sections = {"input": {"path": str(source)}, "output": {"path": str(output)}, "cluster": {"gpus_per_actor": 0}}
        job.write_text(json.dumps({"task": "embed", "model": {"name": model}, **sections}))
        command = [sys.executable, "-m", "shardgen", "run", str(job), "prompt.truncate=prompt"]
        subprocess.run(command, stdout=sys.stderr, check=True)
        seconds = json.loads((output / "_summary.json").read_text())["generation_seconds"]
        return seconds, np.stack(pq.read_table(output)["embedding"].to_numpy())


def _theirs(python: str, model: str, backend: str, batch_size: int, texts: list[str]) -> tuple[float, int, np.ndarray]:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        subprocess.run(
            [python, "-P", PEER, model, backend, str(batch_size), file.name],
            input=json.dumps(texts),
            text=True,
            stdout=sys.stderr,
            check=True,
        )
        found = np.load(file.name)
        return float(found["seconds"]), int(found["batch_size"]), found["vectors"]


if __name__ == "__main__":
    typer.run(main)
