"""The layer of a stock model that gives the logits."""

import torch
from transformers import PreTrainedModel


def find_head(model: PreTrainedModel) -> tuple[str, int]:
    """Its name and width. Remote code may not declare it."""
    declared = model.get_output_embeddings()
    name, head = [
        (name, module)
        for name, module in model.named_modules()
        if module is declared or (declared is None and isinstance(module, torch.nn.Linear))
    ][-1]
    return name, len(head.weight)


class HeadFilter:
    """Hands the head only the tokens whose logits are read. Not every model takes `logits_to_keep`."""

    def __init__(self, head: torch.nn.Module) -> None:
        self.wanted: torch.Tensor | None = None  # for the next pass, into the batch's rows laid end to end
        head.register_forward_pre_hook(self._keep_wanted)

    def _keep_wanted(self, _: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden, wanted = arguments[0], self.wanted
        return hidden if wanted is None else hidden.flatten(0, 1)[None, wanted.to(hidden.device)]
