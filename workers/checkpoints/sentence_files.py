"""The files in which sentence-transformers says how a checkpoint turns a text into one vector."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from workers.checkpoints import hub
from workers.protocol.engine import Checkpoint, SetupError
from workers.protocol.requests import PoolingMode

MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)
OLD_MODE_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")  # of torch.nn
DENSE_FILES = ("model.safetensors", "pytorch_model.bin")
# Each changes the tokens or the states in a way that only that library knows.
UNREAD_KEYS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


@dataclass(frozen=True)
class DenseLayer:
    folder: str
    in_features: int
    out_features: int
    activation: str


@dataclass(frozen=True)
class SentenceFiles:
    """The defaults are those of a checkpoint without such files."""

    modes: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    dense: tuple[DenseLayer, ...] = ()
    normalizes: bool = False
    max_length: int | None = None
    lowers_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name
    default_prompt: str | None = None
    dimensions: int | None = None


def read_sentence_files(checkpoint: Checkpoint) -> SentenceFiles:
    def read(name: str) -> Any:
        file = hub.fetch(checkpoint, name)
        return json.loads(file.read_bytes()) if file else {}

    modules = read("modules.json")
    if not modules:
        return SentenceFiles()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    expected = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), *["Normalize"] * ("Normalize" in kinds)]
    is_own = all(module["type"].startswith("sentence_transformers.") for module in modules)
    if kinds not in (expected, expected[:1]) or modules[0]["path"] or not is_own:
        raise SetupError(
            f"its modules.json has {', '.join(kinds)}; supported is a Transformer in the top folder, "
            "then Pooling, any Dense layers and Normalize"
        )
    text, model = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
    if unread := next(filter(text.get, UNREAD_KEYS), None):
        raise SetupError(f"its sentence_bert_config.json sets {unread}, which is not supported")
    pooling, *dense = [
        {"folder": module["path"]} | read(f"{module['path']}/config.json")
        for kind, module in zip(kinds, modules, strict=True)
        if kind in ("Pooling", "Dense")
    ] or [{}]
    return SentenceFiles(
        modes=_modes(pooling) if pooling else (),
        pools_prompt=pooling.get("include_prompt", True),
        dense=tuple(map(_dense_layer, dense)),
        normalizes="Normalize" in kinds,
        max_length=text.get("max_seq_length"),
        lowers_case=bool(text.get("do_lower_case")),
        prompts=model.get("prompts") or {},
        default_prompt=model.get("default_prompt_name"),
        dimensions=model.get("truncate_dim"),
    )


def dense_weights(checkpoint: Checkpoint, layer: DenseLayer) -> Path:
    if file := hub.fetch_first(checkpoint, tuple(f"{layer.folder}/{name}" for name in DENSE_FILES)):
        return file
    raise SetupError(f"{checkpoint.name} has no {layer.folder}/{DENSE_FILES[0]}; use a checkpoint that was saved whole")


def _modes(pooling: dict[str, Any]) -> tuple[PoolingMode, ...]:
    flagged = [mode for mode, flag in zip(MODES, OLD_MODE_FLAGS, strict=True) if pooling.get(f"pooling_mode_{flag}")]
    named = pooling.get("pooling_mode") or flagged
    modes: tuple[Any, ...] = (named,) if isinstance(named, str) else tuple(named)
    if not modes or not set(modes) <= set(MODES):
        raise SetupError(f"its {pooling['folder']}/config.json is missing, or names none of {', '.join(MODES)}")
    return modes


def _dense_layer(settings: dict[str, Any]) -> DenseLayer:
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS or settings.get("use_residual") or "in_features" not in settings:
        raise SetupError(f"its {settings['folder']} is not a linear layer followed by one of {', '.join(ACTIVATIONS)}")
    return DenseLayer(settings["folder"], settings["in_features"], settings["out_features"], activation)
