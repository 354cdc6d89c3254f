"""Renames an adapter's layers from the class that it was trained on to the class that is loaded.

One checkpoint loads as a text model or as a multimodal wrapper, and wrappers change between releases of
transformers. The names differ only above the first part that does any work, its root: `model.layers` in one
class is `model.language_model.layers` or `language_model.model.layers` in another.
"""

import re
from collections.abc import Iterable

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

PEFT_PREFIX = "base_model.model."
ROOT = re.compile(r"(?:(?:model|language_model|text_model)\.)*([^.]+)")
TOWER = re.compile(r"vis(ual|ion)|audio|multi_modal|connector")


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
