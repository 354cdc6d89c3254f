"""Takes published configs through the driver's checks, and a shrunken random model of each through the engine."""

import functools
import json
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import torch
import transformers
import typer

from benchmarks.architectures.shrinking import VOCABULARY, WINDOW, layers_to_keep, random_model, shrunken
from benchmarks.synthetic import save_tokenizer
from pipeline.errors import JobError
from pipeline.models import resolve_models
from pipeline.spec.resources import ModelSpec
from workers.checkpoints.config import cached_values_per_token
from workers.checkpoints.config_file import read_config
from workers.engine.build import build_engine
from workers.engine.hardware import Hardware
from workers.protocol.engine import Checkpoint, EngineSettings
from workers.protocol.requests import Decoding, Request

SUFFIX, MODELOPT_FILE = "_config.json", "hf_quant_config.json"
NEW_TOKENS, CHUNK_TOKENS = 6, 17
MAX_LOGPROB_ERROR = 1e-3


class Verdict(NamedTuple):
    kind: Literal["agrees", "refused", "FAILS"]
    detail: str


def published(
    folder: Annotated[Path, typer.Argument(help=f"Has NAME{SUFFIX} for each model, and any NAME_{MODELOPT_FILE}.")],
    only: Annotated[str, typer.Option(help="A part of the names to take.")] = "",
) -> None:
    """Each config must be refused by the driver, or run flat and agree with transformers. Otherwise it is exit 1."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    for file in sorted(folder.glob(f"*{SUFFIX}")):
        if file.name.endswith(MODELOPT_FILE) or only not in file.name:
            continue
        try:
            verdict = check(file)
        except Exception as error:  # a user would have seen a traceback, or a refusal after the download
            verdict = Verdict("FAILS", f"{type(error).__name__}: {error}")
        counts[verdict.kind] += 1
        print(f"{file.name.removesuffix(SUFFIX)}: {verdict.kind}: {verdict.detail}", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in counts.items()) or f"{folder} has no such config")
    raise typer.Exit(int(not counts or "FAILS" in counts))


def check(file: Path) -> Verdict:
    name = file.name.removesuffix(SUFFIX)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(file, Path(folder, "config.json"))
        if (modelopt_file := file.with_name(f"{name}_{MODELOPT_FILE}")).exists():
            shutil.copy(modelopt_file, Path(folder, MODELOPT_FILE))
        Path(folder, "model.safetensors").touch()
        save_tokenizer(Path(folder), VOCABULARY)
        try:
            config = resolve_models(ModelSpec(name=folder)).config
        except JobError as error:
            return Verdict("refused", str(error).replace(folder, name))
    return _run_shrunken(json.dumps(shrunken(json.loads(file.read_text()), layers_to_keep(config)), sort_keys=True))


@functools.cache  # the sizes of one family often shrink to the same config
def _run_shrunken(settings: str) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(settings)
        model = random_model(read_config(Checkpoint(folder)))
        model.save_pretrained(folder)
        Path(folder, "config.json").write_text(settings)  # in the published form, not in transformers' own
        save_tokenizer(Path(folder), VOCABULARY)
        models = resolve_models(ModelSpec(name=folder))
        options = EngineSettings(
            models.target, models.target, dtype="float32", chunk_tokens=CHUNK_TOKENS, cache_bytes=64 << 20
        )
        engine, info = build_engine(options, Hardware(torch.device("cpu")))
    if info.model_path != "flat" or info.warnings:
        return Verdict("FAILS", " ".join([f"it runs on the {info.model_path} path.", *info.warnings]))
    cached = sum(layer.num_kv_heads * (layer.key_dim + layer.value_dim) for layer in engine.runner.layout.layers)
    if cached != (planned := cached_values_per_token(models.config)):
        return Verdict("FAILS", f"it caches {cached} values a token, and `plan` counts {planned}")

    tokens = random.Random(0).choices(range(1, VOCABULARY - 1), k=4 * WINDOW)
    prompts = [tokens[: 3 * WINDOW - 2], tokens[: 2 * WINDOW] + tokens[-5:], tokens[-WINDOW + 2 :]]
    for row, prompt in enumerate(prompts):
        engine.add(Request(row, prompt, Decoding(max_new_tokens=NEW_TOKENS, logprobs=True)))
    errors = []
    while engine.has_work:
        for result in engine.step():
            (sample,) = result.outcome
            ids = torch.tensor([prompts[result.row] + sample.tokens[:-1]])
            with torch.inference_mode():
                logits = model(input_ids=ids, use_cache=False).logits
            logprobs = logits[0, -NEW_TOKENS:].log_softmax(-1)
            for expected in (logprobs[range(NEW_TOKENS), sample.tokens], logprobs.max(-1).values):
                errors.append(torch.tensor(sample.logprobs) - expected)
    error = float(torch.cat(errors).abs().max())
    detail = f"{models.config.model_type}, with log-probabilities within {error:.0e}"
    return Verdict("agrees" if error <= MAX_LOGPROB_ERROR else "FAILS", detail)
