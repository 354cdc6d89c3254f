"""Questions about each passage, side by side and in a chain: `python -m benchmarks.questions --help`."""

import itertools
import json
from typing import Annotated

import pyarrow as pa
import typer
from transformers import AutoTokenizer

from benchmarks.command import run_job
from benchmarks.workloads import read_rows
from cachelib.prefix import common_prefix_length

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {
    "money": ("Is money mentioned? Reply yes or no.", ["yes", "no"]),
    "topic": ("Is it mostly about shopping, travel, school or work?", ["shopping", "travel", "school", "work"]),
    "level": ("Is the arithmetic easy, medium or hard?", ["easy", "medium", "hard"]),
    "fractions": ("Does it use fractions? Reply yes or no.", ["yes", "no"]),
    "tone": ("Is the tone formal or casual?", ["formal", "casual"]),
}
CHAIN = {
    "draft": {"ask": "Summarise this.", "max_new_tokens": 40},
    "verdict": {"after": "draft", "ask": "Is that summary complete? Reply yes or no.", "choices": ["yes", "no"]},
    "revision": {"after": "verdict", "ask": "Write a better one.", "max_new_tokens": 40},
}
Gsm8k = Annotated[str, typer.Option(help="Folder with train.jsonl, or a Hub name.")]
app = typer.Typer(help=__doc__)


@app.command()
def chain(gsm8k: Gsm8k = "openai/gsm8k", model: str = MODEL, rows: int = 64, passage_tokens: int = 100) -> None:
    """The tokens that a chain of three questions computes, against the distinct tokens of its conversations."""
    table = pa.table({"text": _passages(gsm8k, model, rows, passage_tokens)})
    keys = "prompt.column=text", f"questions={json.dumps(CHAIN)}", "engine.speculation=never", "engine.max_sequences=16"
    summary, answers = run_job(model, table, *keys)
    tokenizer, prompts = AutoTokenizer.from_pretrained(model), []
    for row in answers.to_pylist():
        texts = [f"{row['text']}\n\n{CHAIN['draft']['ask']}", row["draft"], CHAIN["verdict"]["ask"], row["verdict"]]
        turns = zip(itertools.cycle(["user", "assistant"]), [*texts, CHAIN["revision"]["ask"]])
        messages = [{"role": role, "content": text} for role, text in turns]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        prompts.append(prompt + tokenizer.encode(row["revision"], add_special_tokens=False))
    prompts.sort()
    distinct = sum(map(len, prompts)) - sum(map(common_prefix_length, prompts, prompts[1:]))
    computed = summary["prompt_tokens_computed"] + summary["generated_tokens"]
    without_cache = summary["prompt_tokens"] + summary["generated_tokens"]
    print(
        f"{computed:,} tokens computed, of {distinct:,} distinct ones: {computed / distinct:.3f} times. "
        f"Without prefix caching: {without_cache / distinct:.2f} times"
    )


@app.command()
def forks(
    gsm8k: Gsm8k = "openai/gsm8k",
    model: str = MODEL,
    rows: int = 16,
    passage_tokens: int = 500,
) -> None:
    """Five questions in one job, and in five, on the CPU. Run it while the machine does nothing else."""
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
    app()
