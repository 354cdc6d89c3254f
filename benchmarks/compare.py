"""Runs shardgen end to end through Ray, beside its peers: `python -m benchmarks.compare --help`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer
from transformers import AutoTokenizer

from benchmarks.command import run_shardgen
from benchmarks.limit import matrix_rates, required_operations
from benchmarks.peers import PEERS, THREADS, Measurement, Tokens, Trial
from benchmarks.workloads import Conversation, Data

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
    also: Annotated[list[str] | None, typer.Option(help="Runs shardgen again, with this KEY=VALUE.")] = None,
) -> None:
    """Greedy, float32 unless a line says otherwise, on the CPU. Run it while the machine does nothing else."""
    peers = {name: PEERS[name] for name in peer or PEERS if name != "none"}
    if missing := [name for name in peers if not peers[name].is_installed]:
        raise SystemExit(f"{', '.join(missing)}: not installed; run `pip install '.[bench]'`, or choose with --peer")
    tokenizer, rates = AutoTokenizer.from_pretrained(model), matrix_rates()
    print(f"{model}, {THREADS} cores; GFLOP/s: {', '.join(f'{name} {rate / 1e9:.0f}' for name, rate in rates.items())}")

    with tempfile.TemporaryDirectory() as folder:
        for name in workload or ("label", "solve", "long"):
            rows = Data(gsm8k, banking77).workload(name, scale)
            table, prompts = _prompts(rows.conversations, tokenizer)
            length, theirs = f"decoding.max_new_tokens={rows.max_new_tokens}", {}
            ours = run_shardgen(model, table, length)
            variants = {f"shardgen, {key}": run_shardgen(model, table, length, key) for key in also or ()}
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
            print(_report(ours, variants, theirs, limit), flush=True)


def _prompts(conversations: list[Conversation], tokenizer: Any) -> tuple[pa.Table, list[Tokens]]:
    if tokenizer.chat_template:
        tokens = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)
        return pa.table({"messages": conversations}), tokens["input_ids"]
    texts = ["\n\n".join(message["content"] for message in each) for each in conversations]
    return pa.table({"prompt": texts}), tokenizer(texts)["input_ids"]


def _report(ours: Measurement, variants: dict[str, Measurement], theirs: dict[str, Measurement], limit: float) -> str:
    fastest = min((measurement.seconds for measurement in theirs.values()), default=None)
    lines = [HEADER]
    for title, each in {"shardgen": ours, **variants, **theirs}.items():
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
