"""Runs shardgen end to end through Ray, beside its peers: `python -m benchmarks.compare --help`."""

import tempfile
from pathlib import Path
from typing import Annotated

import pyarrow as pa
import typer
from transformers import AutoTokenizer

from benchmarks.command import run_shardgen
from benchmarks.limit import matrix_rates, required_operations
from benchmarks.peers import PEERS, THREADS, Measurement, Trial
from benchmarks.workloads import Data

HEADER = (
    "| Engine | Seconds | Speed against the fastest peer | Time over the limit | Rows equal to ours | Peak memory |\n"
    "| --- | --- | --- | --- | --- | --- |"
)


def main(
    gsm8k: Annotated[str, typer.Option(help="Folder with test* and train* files, or a Hub name.")] = "openai/gsm8k",
    banking77: Annotated[str, typer.Option(help="Folder with test.csv, or a Hub name.")] = "mteb/banking77",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    workload: Annotated[list[str] | None, typer.Option(help="label, solve or long; all by default.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help=f"{', '.join(PEERS)} or none; all by default.")] = None,
    scale: Annotated[float, typer.Option(help="Multiplies the number of rows.")] = 1,
) -> None:
    """Greedy, float32, on the CPU. Run it while the machine does nothing else."""
    peers = {name: PEERS[name] for name in peer or PEERS if name != "none"}
    if missing := [name for name in peers if not peers[name].is_installed]:
        raise SystemExit(f"{', '.join(missing)}: not installed; run `pip install '.[bench]'`, or choose with --peer")
    tokenizer, rates = AutoTokenizer.from_pretrained(model), matrix_rates()
    print(f"{model}, {THREADS} cores; GFLOP/s: {', '.join(f'{name} {rate / 1e9:.0f}' for name, rate in rates.items())}")

    with tempfile.TemporaryDirectory() as folder:
        for name in workload or ("label", "solve", "long"):
            rows = Data(gsm8k, banking77).workload(name, scale)
            prompts = tokenizer.apply_chat_template(rows.conversations, add_generation_prompt=True)["input_ids"]
            table = pa.table({"messages": rows.conversations})
            ours, theirs = run_shardgen(model, table, f"decoding.max_new_tokens={rows.max_new_tokens}"), {}
            for title, each in peers.items():
                trial = Trial(
                    model, prompts, rows.max_new_tokens, tokenizer.eos_token_id, each.batches[name], Path(folder)
                )
                theirs[f"{title} (batch {trial.batch})"] = each.measure(trial)
            limit = required_operations(model, prompts, ours.answers) / max(rates.values())
            print(
                f"\n{name}: {len(prompts)} rows, {sum(map(len, prompts)):,} prompt tokens, "
                f"{sum(map(len, ours.answers)):,} new tokens; limit {limit:.1f} s\n"
            )
            print(_report(ours, theirs, limit), flush=True)


def _report(ours: Measurement, theirs: dict[str, Measurement], limit: float) -> str:
    fastest = min((measurement.seconds for measurement in theirs.values()), default=None)
    lines = [HEADER]
    for title, each in {"shardgen": ours, **theirs}.items():
        equal = sum(a == b for a, b in zip(each.answers, ours.answers, strict=True))
        cells = [
            title,
            f"{each.seconds:.1f}",
            f"{fastest / each.seconds:.2f}" if fastest else "",
            f"{each.seconds / limit:.2f}",
            "" if each is ours else f"{equal}/{len(ours.answers)}",
            f"{each.peak_memory_bytes / 2**30:.1f} GiB",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    typer.run(main)
