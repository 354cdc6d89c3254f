"""What `speculation: auto` with an assistant costs at a full batch: `python -m benchmarks.idle_assistant --help`."""

import time
from typing import Annotated

import torch
import typer
from transformers import AutoTokenizer

from benchmarks.workloads import Data
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings, SpeculationMode
from workers.protocol.requests import Decoding, OutputFormat, Request

MODES: tuple[SpeculationMode, ...] = ("never", "auto")


def main(
    gsm8k: Annotated[str, typer.Option(help="Folder with test* and train* files, or a Hub name.")] = "openai/gsm8k",
    banking77: Annotated[str, typer.Option(help="Folder with test.csv, or a Hub name.")] = "mteb/banking77",
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    assistant: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Two engines take steps in turn, since a shared machine drifts by more than the difference between them."""
    target, tokenizer = Checkpoint(model), AutoTokenizer.from_pretrained(model)
    settings = {mode: EngineSettings(target, target, Checkpoint(assistant), speculation=mode) for mode in MODES}
    engines = {mode: build_engine(settings[mode], Hardware(torch.device("cpu")))[0] for mode in MODES}
    ends = OutputFormat(end_tokens=frozenset([tokenizer.eos_token_id]))
    for name in ("label", "solve"):
        workload = Data(gsm8k, banking77).workload(name)
        prompts = tokenizer.apply_chat_template(workload.conversations, add_generation_prompt=True)["input_ids"]
        decoding = Decoding(max_new_tokens=workload.max_new_tokens, format=ends)
        for engine in engines.values():
            engine.reset()
            for row, prompt in enumerate(prompts):
                engine.add(Request(row, prompt, decoding))
        seconds = dict.fromkeys(MODES, 0.0)
        while busy := [mode for mode in MODES if engines[mode].has_work]:
            for mode in busy:
                start = time.perf_counter()
                engines[mode].step()
                seconds[mode] += time.perf_counter() - start
        never, auto = seconds["never"], seconds["auto"]
        print(f"{name}: never {never:.1f} s, auto {auto:.1f} s, {auto / never:.3f} times as long", flush=True)


if __name__ == "__main__":
    typer.run(main)
