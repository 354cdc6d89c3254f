"""Merges a LoRA adapter into a model, and refuses it unless the result computes what peft's unmerged model does.

The adapter's layers are first renamed from the class that it was trained on to the class that is loaded. One checkpoint
loads as a text model or as a multimodal wrapper, and wrappers change between releases of transformers. The names differ
only above the first part that does any work, its root: `model.layers` in one class is `model.language_model.layers` or
`language_model.model.layers` in another.
"""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from transformers import PreTrainedModel

from workers.device import allows_fallback
from workers.kernels.compare import logit_tolerance, relative_error
from workers.models.encoders.seq2seq import Encoder
from workers.models.reference import FIRST_ORDINARY_TOKEN, in_float32, plain_logits, sample_encoder_input
from workers.protocol.engine import SetupError

NUM_PROBE_TOKENS = 24
# Of an embedding table that was trained whole, peft saves these beside the one that it loads.
SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.weight$")

PEFT_PREFIX = "base_model.model."
ROOT = re.compile(r"(?:(?:model|language_model|text_model)\.)*([^.]+)")
TOWER = re.compile(r"vis(ual|ion)|audio|multi_modal|connector")


def merge_adapter(model: PreTrainedModel, folder: Path, encoder: Encoder | None, names: tuple[str, str]) -> None:
    """`names` are the adapter's and the model's, for a message."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # what peft warns of is checked here
            adapted = _attach(model, folder)
            unmerged = _probe_logits(model, encoder)
            _untie(model)
            adapted.merge_and_unload(safe_merge=True)
            error = relative_error(_probe_logits(model, encoder)[None], unmerged[None])
        if not error <= logit_tolerance(model.dtype):
            raise ValueError(f"merging it moves the logits by {error:.1%} from those of peft's unmerged model")
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        if not allows_fallback(error):
            raise
        reason = " ".join(str(error).split())[:300]
        raise SetupError(
            f"model.adapter: cannot merge {names[0]} into {names[1]}: {reason}\n"
            "Use the model that it was trained on, or a checkpoint that was saved with the adapter merged."
        ) from error


def _attach(model: PreTrainedModel, folder: Path) -> Any:
    config = peft.LoraConfig.from_pretrained(str(folder))
    assert isinstance(config, peft.LoraConfig)
    config.inference_mode = True
    saved = renamed(config, peft.load_peft_weights(str(folder), "cpu"), model)
    _resize_vocabulary(model, saved)
    adapted = peft.PeftModel(model, config).eval()
    report: Any = peft.set_peft_model_state_dict(adapted, saved)
    for name in report.unexpected_keys:
        if not SPARE_COPY.search(name):
            raise ValueError(f"the model has no place for {name.removeprefix(PEFT_PREFIX)}")
    # Weights that are tied have several names, and one of them is saved.
    weights = dict(adapted.named_parameters(remove_duplicate=False))
    loaded = {weights[name].data_ptr() for name in weights.keys() - set(report.missing_keys)}
    for name in report.missing_keys:
        if "lora_" in name and weights[name].data_ptr() not in loaded:
            raise ValueError(f"the adapter lacks {name.removeprefix(PEFT_PREFIX)}")
    return adapted


def _resize_vocabulary(model: PreTrainedModel, saved: dict[str, torch.Tensor]) -> None:
    """To that of the embeddings or the head, if the adapter saved them."""
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    names = [name for name, module in model.named_modules() if module in tables]
    keys = [
        [f"{PEFT_PREFIX}{name}{inner}.weight" for inner in ("", ".base_layer", ".token_adapter.base_layer")]
        for name in names
    ]
    sizes = [next((len(saved[key]) for key in candidates if key in saved), 0) for candidates in keys]
    embeddings, head = (table.get_parameter("weight") for table in tables)
    if max(sizes) in (0, len(embeddings)):
        return
    if max(sizes) > len(embeddings) and not all(sizes) and embeddings is not head:
        raise ValueError(f"it adds tokens, but did not save their rows of {names[sizes.index(0)]}")
    model.resize_token_embeddings(max(sizes), mean_resizing=False)


def _untie(model: PreTrainedModel) -> None:
    """Unmerged, an adapter changes its own layer alone. Merged into a tied weight, it would change the other too."""
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for module in model.modules():
        base = getattr(module, "base_layer", None)
        weight = getattr(base, "weight", None)
        if base is not None and isinstance(weight, torch.nn.Parameter) and uses.count(id(weight)) > 1:
            base.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)


def _probe_logits(model: PreTrainedModel, encoder: Encoder | None) -> torch.Tensor:
    last_token = model.config.get_text_config().vocab_size - 1  # added tokens come last
    tokens = torch.linspace(FIRST_ORDINARY_TOKEN, last_token, NUM_PROBE_TOKENS).long().tolist()
    with in_float32(model):  # so that only the rounding of the merged weights shows
        return plain_logits(model, tokens, encoder, sample_encoder_input(encoder, tokens))


def renamed(config: LoraConfig, saved: dict[str, torch.Tensor], model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The saved weights under the model's names. Changes `config` to match them."""
    roots = _roots(model.state_dict())
    moves: dict[str, str] = {}  # from the adapter's root to the model's
    weights = {}
    for key, weight in saved.items():
        name = key.removeprefix(PEFT_PREFIX)
        ((part, root),) = _roots([name]).items()
        if part not in roots and TOWER.search(part):
            continue  # not loaded, so no answer depends on it
        moves[root] = roots.get(part, root)
        weights[PEFT_PREFIX + _moved(name, moves)] = weight
    if any(old != new for old, new in moves.items()):
        _retarget(config, model, moves)
    return weights


def _retarget(config: LoraConfig, model: torch.nn.Module, moves: dict[str, str]) -> None:
    """Patterns are matched against the names that they were written for."""
    back = {new: old for old, new in moves.items()}
    trained_names = {name: _moved(name, back) for name, _ in model.named_modules() if name and _root(name) in back}
    targets = {name: old for name, old in trained_names.items() if _is_target(config, old)}
    config.rank_pattern = _by_module(config.rank_pattern or {}, targets)
    config.alpha_pattern = _by_module(config.alpha_pattern or {}, targets)
    config.target_modules = list(targets)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    if config.modules_to_save:
        config.modules_to_save = [_moved(name, moves) for name in config.modules_to_save]
    if config.target_parameters:
        config.target_parameters = [_moved(name, moves) for name in config.target_parameters]


def _is_target(config: LoraConfig, name: str) -> bool:
    return bool(config.target_modules and check_target_module_exists(config, name))


def _by_module(patterns: dict[str, int], trained_names: dict[str, str]) -> dict[str, int]:
    keys = {name: get_pattern_key(list(patterns), old) for name, old in trained_names.items()}
    return {name: patterns[key] for name, key in keys.items() if key in patterns}


def _roots(names: Iterable[str]) -> dict[str, str]:
    """By their last part."""
    return {root.rpartition(".")[2]: root for root in map(_root, names)}


def _root(name: str) -> str:
    match = ROOT.match(name)
    assert match
    return match[0]


def _moved(name: str, moves: dict[str, str]) -> str:
    root = _root(name)
    return moves.get(root, root) + name.removeprefix(root)
