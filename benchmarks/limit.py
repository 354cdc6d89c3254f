"""The time that no float32 engine can beat: the linear layers alone, at this machine's best rate."""

import timeit

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from cachelib.prefix import common_prefix_length

SIDE = 2048


def matrix_rates() -> dict[str, float]:
    """Operations a second of torch's own products. Its default BLAS may not use the widest vectors."""
    left, right = torch.randn(2, SIDE, SIDE)
    products = {"BLAS": lambda: left @ right}
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(right, SIDE)
        products["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], "")
    return {name: 2 * SIDE**3 / min(timeit.repeat(product, number=1, repeat=20)) for name, product in products.items()}


def operations_per_token(model_name: str) -> tuple[int, int]:
    """In the layers, and in the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name))
    layers = sum(m.weight.numel() for m in model.base_model.modules() if isinstance(m, torch.nn.Linear | Conv1D))
    return 2 * layers, 2 * model.get_output_embeddings().weight.numel()


def required_operations(model_name: str, prompts: list[list[int]], answers: list[list[int]]) -> int:
    """Each distinct prefix runs once through the layers, and each new token once through the head."""
    layers, head = operations_per_token(model_name)
    ordered = sorted(prompts)
    distinct = sum(
        len(prompt) - common_prefix_length(before, prompt)
        for before, prompt in zip([[], *ordered], ordered, strict=False)
    )
    new = sum(map(len, answers))
    return layers * (distinct + new - len(answers)) + head * new
