"""Multiple choice, labelling and structured output: `python -m benchmarks.scoring --help`."""

import json
import random
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import typer
from transformers import AutoTokenizer

from benchmarks.command import run_job
from benchmarks.limit import operations_per_token, peak_rates, required_operations
from benchmarks.workloads import Data, read_rows

app = typer.Typer(help="On the CPU; the harness is in float32. Run it on an idle machine.", add_completion=False)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Banking77 = Annotated[str, typer.Option(help="Folder with test.csv, or a Hub name.")]
SCHEMA = {
    "type": "object",
    "properties": {"summary": {"type": "string"}, "is_urgent": {"type": "boolean"}, "next_step": {"type": "string"}},
    "required": ["summary", "is_urgent", "next_step"],
    "additionalProperties": False,
}


@app.command()
def choices(truthfulqa: Path, rows: int = 200, batch: list[int] | None = None, model: str = MODEL) -> None:
    """TruthfulQA's mc_task.json, five-shot, beside lm-evaluation-harness's `hf` backend."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    generator, questions = random.Random(0), []
    for row in generator.sample(json.loads(truthfulqa.read_text()), rows + 5):
        options = generator.sample([text for text in row["mc1_targets"] if text], sum(map(bool, row["mc1_targets"])))
        right = next(text for text in options if row["mc1_targets"][text])
        questions.append({"prompt": f"Q: {row['question']}\nA:", "options": options, "answer": right})
    shots, questions = "".join(f"{row['prompt']} {row['answer']}\n\n" for row in questions[:5]), questions[5:]
    table = pa.Table.from_pylist([row | {"prompt": shots + row["prompt"]} for row in questions])
    summary, output = run_job(model, table, "task=eval", "eval.choices_column=options", "prompt.chat=false")
    print(f"shardgen: {summary['generation_seconds']:.1f} s; accuracy {summary['metrics']['accuracy']['value']:.3f}")

    pairs = [(row["prompt"], f" {option}") for row in table.to_pylist() for option in row["options"]]
    for size in batch or [8]:
        theirs, start = HFLM(model, device="cpu", dtype="float32", batch_size=size), time.perf_counter()
        scores = iter(
            theirs.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
        )
        seconds = time.perf_counter() - start
        picks = [row["options"][np.argmax([next(scores)[0] for _ in row["options"]])] for row in questions]
        same = sum(a == b for a, b in zip(picks, output["prediction"].to_pylist(), strict=True))
        print(
            f"hf, batch {size}: {seconds:.1f} s, {seconds / summary['generation_seconds']:.1f} times ours; "
            f"{same}/{rows} same picks"
        )


@app.command()
def labels(
    banking77: Banking77 = "mteb/banking77",
    model: str = MODEL,
    rows: Annotated[int, typer.Option(min=1)] = 128,
    shots: Annotated[int, typer.Option(help="Further rows, shown with their answers before each message.")] = 0,
) -> None:
    """The rows of `label` with all 77 choices: by free generation, greedily and exactly."""
    known = {row["text"]: row.get("category") or row["label_text"] for row in read_rows(banking77, "test")}
    intents = list(dict.fromkeys(known.values()))
    drawn = Data("", banking77).label(shots + rows)
    worked = []
    for _, message in drawn[:shots]:
        worked += [message, {"role": "assistant", "content": known[message["content"]]}]
    conversations = [[opening, *worked, message] for opening, message in drawn[shots:]]
    table = pa.table({"messages": conversations, "known": [known[turns[-1]["content"]] for turns in conversations]})
    free, output = run_job(model, table, "decoding.max_new_tokens=12")
    valid = sum(text in intents for text in output["generated_text"].to_pylist())
    print(f"free generation: {free['generation_seconds']:.1f} s; {valid}/{len(table)} valid labels")

    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    nodes = len({tuple(tokens[: end + 1]) for tokens in tokenizer(intents)["input_ids"] for end in range(len(tokens))})
    operations = required_operations(model, prompts, [[0]] * len(prompts)) + len(prompts) * nodes * sum(
        operations_per_token(model)
    )
    limit, picks = operations / peak_rates()["int16"], []
    print(f"the whole tree has {nodes} nodes; its limit is {limit:.1f} s")
    for method in ("method=greedy", "skip_unlikely=true", "method=exact"):
        keys = (
            "task=label",
            f"label.choices={json.dumps(intents)}",
            f"label.{method}",
            "label.reference_column=known",
        )
        summary, output = run_job(model, table, *keys)
        picks.append(output["predicted_label"].to_pylist())
        seconds, valid = summary["generation_seconds"], sum(pick in intents for pick in picks[-1])
        print(
            f"{method}: {seconds:.1f} s, {seconds / free['generation_seconds']:.2f} times free generation, "
            f"{seconds / limit:.2f} times the limit; {valid}/{len(table)} valid labels; "
            f"accuracy {summary['metrics']['accuracy']['value']:.3f}"
        )
    print(f"greedy and exact disagree on {sum(a != b for a, b in zip(picks[0], picks[-1], strict=True))} rows")


@app.command()
def schema(banking77: Banking77 = "mteb/banking77", model: str = MODEL, repeats: int = 2) -> None:
    """128 messages as JSON of up to 96 tokens. Free decoding is given the same number of tokens for each row."""
    texts = [row["text"] for row in random.Random(0).sample(read_rows(banking77, "test"), 128)]
    request = f"Describe this message as JSON with the keys {', '.join(SCHEMA['properties'])}: "
    bodies = [{"messages": [{"role": "user", "content": request + text}]} for text in texts]
    guided = [
        body | {"max_tokens": 96, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
        for body in bodies
    ]
    for _ in range(repeats):
        ours, output = run_job(model, _batch_file(guided), "output.max_error_rate=1")
        lengths = output["num_generated_tokens"].to_pylist()
        free, _ = run_job(
            model,
            _batch_file([body | {"max_tokens": n, "min_tokens": n} for body, n in zip(bodies, lengths, strict=True)]),
        )
        rates = [run["generated_tokens"] / run["generation_seconds"] for run in (ours, free)]
        print(
            f"tokens a second: {rates[0]:.0f} with the schema, {rates[1]:.0f} free "
            f"({rates[0] / rates[1]:.0%}); {ours['rows_failed']} cut off"
        )


def _batch_file(bodies: list[dict]) -> list[dict]:
    return [
        {"custom_id": str(i), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for i, body in enumerate(bodies)
    ]


if __name__ == "__main__":
    app()
