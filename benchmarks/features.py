"""Beams, encoder-decoders, drafts, quantization and start-up: `python -m benchmarks.features --help`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import torch
import typer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    AutoTokenizer,
)

from benchmarks.command import run_shardgen, seconds_to_start
from benchmarks.peers import Measurement, Tokens
from benchmarks.workloads import read_rows
from pipeline.prompts.media.audio import read_waveform
from pipeline.prompts.media.files import MediaFile
from workers.checks.quantization import Text, measure_loss
from workers.loading import load_runner
from workers.models.weights.load import WeightConfig
from workers.protocol.engine import Checkpoint

app = typer.Typer(
    help="On the CPU; transformers is in float32. Run it while the machine does nothing else.", add_completion=False
)
Gsm8k = Annotated[str, typer.Option(help="Folder with a test* file, or a Hub name.")]
Batches = Annotated[list[int], typer.Option("--batch", default_factory=lambda: [8, 32], help="For transformers.")]


@app.command()
def beams(batches: Batches, gsm8k: Gsm8k = "openai/gsm8k", model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """32 rows of `solve` with 4 beams."""
    questions = _questions(gsm8k, 32)
    ours = run_shardgen(model, pa.table({"prompt": questions}), "decoding.max_new_tokens=192", "decoding.num_beams=4")
    tokenizer, stock = AutoTokenizer.from_pretrained(model, padding_side="left"), _load(AutoModelForCausalLM, model)

    def generate(texts: list[str]) -> torch.Tensor:
        chats = [[{"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        return stock.generate(**inputs, max_new_tokens=192, num_beams=4)[:, inputs["input_ids"].shape[1] :]

    _compare(ours, generate, questions, batches, tokenizer.eos_token_id)


@app.command()
def text_to_text(batches: Batches, gsm8k: Gsm8k = "openai/gsm8k", model: str = "google/flan-t5-base") -> None:
    """The 96 questions of `solve`, greedy."""
    questions = _questions(gsm8k, 96)
    ours = run_shardgen(model, pa.table({"prompt": questions}), "decoding.max_new_tokens=192")
    tokenizer, stock = AutoTokenizer.from_pretrained(model), _load(AutoModelForSeq2SeqLM, model)

    def generate(texts: list[str]) -> torch.Tensor:
        return stock.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=192)[:, 1:]

    _compare(ours, generate, questions, batches, tokenizer.eos_token_id)


@app.command()
def speech(folder: Path, batches: Batches, copies: int = 4, model: str = "openai/whisper-base") -> None:
    """English WAV files of under 29 seconds. Each copy starts a little later, so that none is reused."""
    processor, rate = AutoProcessor.from_pretrained(model), 16_000
    clips = [read_waveform(MediaFile(path.name, path.read_bytes()), rate) for path in sorted(folder.glob("*.wav"))]
    waveforms = [np.pad(clip, (copy * rate // copies, 0)) for copy in range(copies) for clip in clips]
    rows = pa.table({"audio": [{"array": waveform, "sampling_rate": rate} for waveform in waveforms]})
    ours, stock = run_shardgen(model, rows, "prompt.language=en"), _load(AutoModelForSpeechSeq2Seq, model)

    def generate(batch: list[Any]) -> torch.Tensor:
        features = processor(batch, sampling_rate=rate, return_tensors="pt")
        return stock.generate(**features, language="en", task="transcribe", max_new_tokens=256)

    _compare(ours, generate, waveforms, batches, processor.tokenizer.eos_token_id)


@app.command()
def assist(
    gsm8k: Gsm8k = "openai/gsm8k",
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    assistant: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """3 rows of `solve`, one at a time, with 96 new tokens."""
    questions, keys = _questions(gsm8k, 3), ("engine.max_sequences=1", "decoding.max_new_tokens=96")
    plain, ours = (
        run_shardgen(model, pa.table({"prompt": questions}), *keys, key)
        for key in ("engine.speculation=never", f"model.assistant={assistant}")
    )
    _compare_with_plain(plain, ours)
    tokenizer = AutoTokenizer.from_pretrained(model)
    stock, helper = (_load(AutoModelForCausalLM, name) for name in (model, assistant))

    def generate(texts: list[str]) -> torch.Tensor:
        chat = [{"role": "user", "content": texts[0]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return stock.generate(**inputs, max_new_tokens=96, assistant_model=helper)[:, inputs["input_ids"].shape[1] :]

    _compare(ours, generate, questions, [1], tokenizer.eos_token_id)


@app.command()
def lookup(gsm8k: Gsm8k = "openai/gsm8k", model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", rows: int = 3) -> None:
    """Mending the spelling of worked problems, one at a time, with looked-up drafts and without."""
    worked = [f"{row['question']} {row['answer']}" for row in read_rows(gsm8k, "test", "main")[:rows]]
    prompts = [f"Copy this text, correcting its spelling:\n\n{text.replace(' the ', ' teh ')}" for text in worked]
    keys = ("engine.max_sequences=1", "decoding.max_new_tokens=160")
    plain, auto = (
        run_shardgen(model, pa.table({"prompt": prompts}), *keys, f"engine.speculation={mode}")
        for mode in ("never", "auto")
    )
    _compare_with_plain(plain, auto)


@app.command()
def perplexity(
    gsm8k: Gsm8k = "openai/gsm8k", model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", texts: int = 8
) -> None:
    """What a quantized cache and 8-bit weights cost on worked problems, in texts of 1,024 tokens."""
    worked = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in read_rows(gsm8k, "test", "main"))
    tokens = AutoTokenizer.from_pretrained(model).encode(worked, verbose=False)
    exact, int8, fp8 = (
        load_runner(Checkpoint(model), WeightConfig(torch.device("cpu"), torch.float32, quantization), print)
        for quantization in (None, "int8", "fp8")
    )
    for title, runner, bits in (
        ("dtype int8", int8, None),
        ("dtype fp8", fp8, None),
        ("cache_dtype int8", exact, 8),
        ("cache_dtype int4", exact, 4),
    ):
        loss = measure_loss(exact, runner, bits, [Text(tokens[1024 * i : 1024 * (i + 1)]) for i in range(texts)])
        print(f"{title}: perplexity {loss.perplexity_rise:+.2%}, same likeliest token {loss.same_best_token:.1%}")


@app.command()
def start_up(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", repeats: int = 3) -> None:
    """From the command to its actor's being ready, with the model downloaded and the kernels compiled."""
    for _ in range(repeats):
        print(f"{seconds_to_start(model):.1f} s")


def _questions(gsm8k: str, count: int) -> list[str]:
    return [row["question"] for row in read_rows(gsm8k, "test", "main")[:count]]


def _load(loader: Any, name: str) -> Any:
    return loader.from_pretrained(name, dtype=torch.float32)


def _compare_with_plain(plain: Measurement, auto: Measurement) -> None:
    print(f"never: {plain.seconds:.1f} s; auto: {auto.seconds:.1f} s, {plain.seconds / auto.seconds:.2f} times as fast")
    print(f"the same tokens: {plain.answers == auto.answers}; peak memory {auto.peak_memory_bytes / 2**30:.1f} GiB")


def _compare(
    ours: Measurement, generate: Callable[[list[Any]], torch.Tensor], rows: list[Any], batches: list[int], end: int
) -> None:
    def until_end(tokens: Tokens) -> Tokens:
        return tokens[: tokens.index(end)] if end in tokens else tokens

    print(f"shardgen: {ours.seconds:.1f} s for {len(rows)} rows and {sum(map(len, ours.answers)):,} new tokens")
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))  # so that batches need little padding
    for size in batches:
        start, answers = time.perf_counter(), []
        for first in range(0, len(order), size):
            answers += generate([rows[index] for index in order[first : first + size]]).tolist()
        seconds = time.perf_counter() - start
        equal = sum(until_end(theirs) == until_end(ours.answers[i]) for i, theirs in zip(order, answers, strict=True))
        print(
            f"generate, batch {size}: {seconds:.1f} s, {seconds / ours.seconds:.2f} times ours; "
            f"{equal}/{len(rows)} rows equal",
            flush=True,
        )


if __name__ == "__main__":
    app()
