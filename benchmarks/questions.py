"""Five questions about each passage, in one job and in five: `python -m benchmarks.questions --help`."""

import json
from typing import Annotated

import pyarrow as pa
import typer
from transformers import AutoTokenizer

from benchmarks.command import run_job
from benchmarks.workloads import read_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {
    "money": ("Is money mentioned? Reply yes or no.", ["yes", "no"]),
    "topic": ("Is it mostly about shopping, travel, school or work?", ["shopping", "travel", "school", "work"]),
    "level": ("Is the arithmetic easy, medium or hard?", ["easy", "medium", "hard"]),
    "fractions": ("Does it use fractions? Reply yes or no.", ["yes", "no"]),
    "tone": ("Is the tone formal or casual?", ["formal", "casual"]),
}


def main(
    gsm8k: Annotated[str, typer.Option(help="Folder with train.jsonl, or a Hub name.")] = "openai/gsm8k",
    model: str = MODEL,
    rows: int = 16,
    passage_tokens: int = 500,
) -> None:
    """On the CPU. Run it while the machine does nothing else."""
    table = pa.table({"text": _passages(gsm8k, model, rows, passage_tokens)})
    questions = {name: {"ask": ask, "choices": choices} for name, (ask, choices) in QUESTIONS.items()}
    together, answers = run_job(model, table, "prompt.column=text", f"questions={json.dumps(questions)}")
    seconds, tokens, num_same, largest_gap = 0.0, 0, 0, 0.0
    for name, (ask, choices) in QUESTIONS.items():
        keys = "task=label", f"label.choices={json.dumps(choices)}", f"prompt.template={{{{ text }}}}\n\n{ask}"
        summary, alone = run_job(model, table, *keys)
        seconds += summary["generation_seconds"]
        tokens += summary["prompt_tokens_computed"]
        for ours, theirs in zip(answers.to_pylist(), alone.to_pylist(), strict=True):
            num_same += ours[name] == theirs["predicted_label"]
            largest_gap = max(largest_gap, abs(ours[f"{name}_confidence"] - theirs["confidence"]))
    print(f"one job: {together['generation_seconds']:.1f} s, {together['prompt_tokens_computed']:,} tokens computed")
    print(f"five label jobs: {seconds:.1f} s, {tokens:,} tokens computed")
    print(
        f"{seconds / together['generation_seconds']:.2f} times as fast; {num_same}/{rows * len(QUESTIONS)} same "
        f"answers; the largest difference in confidence is {largest_gap:.2g}"
    )


def _passages(gsm8k: str, model: str, count: int, length: int) -> list[str]:
    """Runs of worked problems, which share nothing."""
    tokenizer, passages, tokens = AutoTokenizer.from_pretrained(model), [], []
    for row in read_rows(gsm8k, "train", "main"):
        tokens += tokenizer.encode(f"{row['question']}\n{row['answer']}\n\n", add_special_tokens=False)
        if len(tokens) >= length:
            passages.append(tokenizer.decode(tokens[:length]))
            tokens = []
        if len(passages) == count:
            return passages
    raise SystemExit(f"{gsm8k} has too few training problems for {count} passages")


if __name__ == "__main__":
    typer.run(main)
