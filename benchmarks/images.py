"""Images with one long instruction, beside transformers' batched `generate`: `python -m benchmarks.images --help`."""

import io
import json
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import torch
import typer
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.command import run_job
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from workers.checkpoints import hub
from workers.checkpoints.images import PROCESSOR_FILES, load_processor
from workers.protocol.engine import Checkpoint

app = typer.Typer(add_completion=False)
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "black", "white")
INSTRUCTION = (
    "You are writing entries for a catalogue of simple drawings, which will be read aloud to people who cannot see "
    "them. Each drawing has a plain background and a few shapes on it. Begin with the colour of the background. Then "
    "name each shape, from the largest to the smallest, with its colour and its place: top, bottom, left, right or "
    "middle. Use everyday words for colours, and do not guess what a shape might stand for. If one shape covers part "
    "of another, say which is in front. If two shapes have the same colour, say so once, and do not repeat it. Do not "
    "mention the size of the picture, the quality of the drawing or these instructions. Write whole sentences in the "
    "present tense, without lists or headings, and stop as soon as every shape has been named. A reader should be "
    "able to sketch the drawing from your entry alone. Now write the entry for this drawing."
)


@app.command()
def main(
    rows: int = 32,
    longest_edge: Annotated[int, typer.Option(help="For both sides. 512 is one tile; the checkpoint's is 2048.")] = 512,
    new_tokens: int = 32,
    batch: Annotated[list[int] | None, typer.Option(help="transformers' batch sizes; 8, 16 and 32 if none.")] = None,
    model: str = MODEL,
) -> None:
    """On the CPU, `generate` in float32. Both times include preparing the pixels. Run it on an idle machine."""
    files = [_drawing(seed) for seed in range(rows)]
    with tempfile.TemporaryDirectory() as folder:
        _link_checkpoint(model, Path(folder), longest_edge)
        table = pa.table({"prompt": [INSTRUCTION] * rows, "image": files})
        summary, output = run_job(folder, table, "prompt.image_column=image", f"decoding.max_new_tokens={new_tokens}")
        ours = summary["generation_seconds"]
        print(f"shardgen: {ours:.1f} s; {output['num_input_tokens'][0]} tokens in a prompt")

        processor = load_processor(Checkpoint(folder), AutoConfig.from_pretrained(folder))
        stock = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        for size in batch or [8, 16, 32]:
            start = time.perf_counter()
            batches = (files[first : first + size] for first in range(0, rows, size))
            answers = [answer for part in batches for answer in _generate(stock, processor, part, new_tokens)]
            seconds = time.perf_counter() - start
            same = sum(a == b for a, b in zip(answers, output["generated_tokens"].to_pylist(), strict=True))
            print(
                f"generate, batch {size}: {seconds:.1f} s, {seconds / ours:.2f} times ours; {same}/{rows} same tokens"
            )


def _drawing(seed: int) -> bytes:
    draw = np.random.default_rng(seed)
    background, *colours = draw.permutation(COLOURS)[:4]
    image = Image.new("RGB", (640, 480), background)
    canvas = ImageDraw.Draw(image)
    for colour in colours:
        x, y, radius = draw.integers([80, 80, 40], [560, 400, 120]).tolist()
        shape = canvas.ellipse if draw.random() < 0.5 else canvas.rectangle
        shape((x - radius, y - radius, x + radius, y + radius), fill=colour)
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


def _link_checkpoint(model: str, folder: Path, longest_edge: int) -> None:
    checkpoint = resolve_models(ModelSpec(name=model)).target
    hub.fetch_all(checkpoint, PROCESSOR_FILES)
    hub.fetch_weights(checkpoint)
    for file in hub.fetch(checkpoint, "config.json").parent.iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": longest_edge}}
            (folder / file.name).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)


def _generate(model, processor, files: list[bytes], new_tokens: int) -> list[list[int]]:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]}]
    inputs = processor(
        images=[[Image.open(io.BytesIO(file))] for file in files],
        text=[processor.apply_chat_template(messages, add_generation_prompt=True)] * len(files),
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )
    found = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    end = model.generation_config.eos_token_id
    return [tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in found.tolist()]


if __name__ == "__main__":
    app()
