"""Runs shardgen end to end through Ray, beside its peers: `python -m benchmarks.compare --help`."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer
from transformers import AutoTokenizer

from benchmarks.command import run_shardgen
from benchmarks.limit import peak_rates, required_operations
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
    busy: Annotated[bool, typer.Option(help="Runs shardgen again, beside one busy process.")] = False,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each engine, in turn; the median counts.")] = 3,
    converted: Annotated[Path | None, typer.Option(help="Keeps the peers' weights for the next run.")] = None,
) -> None:
    """Greedy, each engine in its default dtype, on the CPU. Run it while the machine does nothing else."""
    peers = {name: PEERS[name] for name in peer or PEERS if name != "none"}
    if missing := [name for name in peers if not peers[name].is_installed]:
        raise SystemExit(f"{', '.join(missing)}: not installed; run `make bench`, or choose with --peer")
    tokenizer, rates = AutoTokenizer.from_pretrained(model), peak_rates()
    print(
        f"{model}, {THREADS} cores; peak Gop/s: {', '.join(f'{name} {rate / 1e9:.0f}' for name, rate in rates.items())}"
    )

    with tempfile.TemporaryDirectory() as temporary:
        folder = (converted or Path(temporary)).resolve() / model.replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        for name in workload or ("label", "solve", "long"):
            rows = Data(gsm8k, banking77).workload(name, scale)
            table, prompts = _prompts(rows.conversations, tokenizer)
            length = f"decoding.max_new_tokens={rows.max_new_tokens}"
            engines = {"shardgen": partial(run_shardgen, model, table, length)}
            engines |= {f"shardgen, {key}": partial(run_shardgen, model, table, length, key) for key in also or ()}
            if busy:
                engines["shardgen, beside a busy process"] = partial(_beside_a_busy_process, engines["shardgen"])
            for title, other in peers.items():
                batch = other.batches[name]
                trial = Trial(model, prompts, rows.max_new_tokens, tokenizer.eos_token_id, batch, folder)
                engines[f"{title} (batch {batch})"] = partial(other.measure, trial)
            measured = _medians(engines, repeats)
            rates = {name: max(rate, rates[name]) for name, rate in peak_rates().items()}
            ours = measured["shardgen"]
            limit = required_operations(model, prompts, ours.answers) / rates["int16"]
            print(
                f"\n{name}: {len(prompts)} rows, {sum(map(len, prompts)):,} prompt tokens, "
                f"{sum(map(len, ours.answers)):,} new tokens; limit {limit:.1f} s "
                f"at {rates['int16'] / 1e9:.0f} Gop/s\n"
            )
            print(_report(measured, limit), flush=True)


def _beside_a_busy_process(measure: Callable[[], Measurement]) -> Measurement:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return measure()
        finally:
            neighbour.kill()


def _prompts(conversations: list[Conversation], tokenizer: Any) -> tuple[pa.Table, list[Tokens]]:
    if tokenizer.chat_template:
        tokens = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)
        return pa.table({"messages": conversations}), tokens["input_ids"]
    texts = ["\n\n".join(message["content"] for message in messages) for messages in conversations]
    return pa.table({"prompt": texts}), tokenizer(texts)["input_ids"]


def _medians(engines: dict[str, Callable[[], Measurement]], repeats: int) -> dict[str, Measurement]:
    """In turn, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[Measurement]] = {title: [] for title in engines}
    for _ in range(repeats):
        for title, measure in engines.items():
            runs[title].append(measure())
            print(f"{title}: {runs[title][-1].seconds:.1f} s", file=sys.stderr)
    return {title: sorted(found, key=lambda run: run.seconds)[repeats // 2] for title, found in runs.items()}


def _report(measured: dict[str, Measurement], limit: float) -> str:
    ours = measured["shardgen"]
    fastest = min((run.seconds for title, run in measured.items() if not title.startswith("shardgen")), default=None)
    lines = [HEADER]
    for title, run in measured.items():
        equal = sum(a == b for a, b in zip(run.answers, ours.answers, strict=True))
        cells = [
            title,
            f"{run.seconds:.1f}",
            f"{fastest / run.seconds:.2f}" if fastest else "",
            f"{run.seconds / limit:.2f}",
            "" if run is ours else f"{equal}/{len(ours.answers)}",
            f"{run.peak_memory_bytes / 2**30:.1f} GiB",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    typer.run(main)
