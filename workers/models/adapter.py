"""Merges a LoRA adapter into a model, and refuses it unless the result computes what peft's unmerged model does."""

import re
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from workers.messages import SetupError
from workers.models.adapter_names import PEFT_PREFIX, renamed
from workers.models.encoder import Encoder
from workers.models.probe import FIRST_ORDINARY_TOKEN, TOLERANCE, plain_logits, sample_source

NUM_PROBE_TOKENS = 24
# Of an embedding table that was trained whole, peft saves these beside the one that it loads.
SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.weight$")


def merge_adapter(model: PreTrainedModel, folder: Path, encoder: Encoder | None, names: tuple[str, str]) -> None:
    """`names` are the adapter's and the model's, for a message."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # what peft warns of is checked here
            adapted = _attach(model, folder)
            unmerged = _probe_logits(model, encoder)
            _untie(model)
            adapted.merge_and_unload(safe_merge=True)
            error = (_probe_logits(model, encoder) - unmerged).norm() / unmerged.norm()
        if not error <= TOLERANCE[model.dtype]:
            raise ValueError(f"merging it moves the logits by {error:.1%} from those of peft's unmerged model")
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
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
    return plain_logits(model, tokens, encoder, sample_source(encoder, tokens))
