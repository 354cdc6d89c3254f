"""What turns a model's final states into an embedding or a classifier's logits, besides the pooling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import CausalLMOutput

from workers.checkpoints.sentence_files import dense_weights, read_sentence_files
from workers.kernels.linear import FloatWeights, torch_linear
from workers.models.modules import StatesHead, linear_weights
from workers.protocol.engine import Checkpoint, SetupError

Projection = Callable[[torch.Tensor], torch.Tensor]  # of one pooled vector: float32 [1, features], on the host
# Besides the generic one, these classes also apply `score` to the last token's state.
LAST_TOKEN_CLASSIFIERS = ("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "bloom", "falcon", "mpt")


class StatesModel(PreTrainedModel):
    """A decoder whose `logits` are its final states, so that every runner and the check at load take it."""

    base_model_prefix = "model"

    def __init__(self, loaded: PreTrainedModel) -> None:
        """`loaded` is a bare decoder, or a sequence classifier."""
        nn.Module.__init__(self)  # the base class would choose an attention implementation again
        self.config, self.model = loaded.config, loaded.base_model
        self.config.final_logit_softcapping = None
        self.states_head = StatesHead(self.model.get_input_embeddings().weight)
        self.score = None if loaded is self.model else _score_layer(loaded)

    def get_output_embeddings(self) -> nn.Module:
        return self.states_head

    def set_attn_implementation(self, attn_implementation: Any, *arguments: Any, **options: Any) -> None:
        self.model.set_attn_implementation(attn_implementation, *arguments, **options)

    def get_experts_implementation(self) -> Any:
        return self.model.get_experts_implementation()

    def set_experts_implementation(self, experts_implementation: Any) -> None:
        self.model.set_experts_implementation(experts_implementation)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None = None,
        **options: Any,
    ) -> CausalLMOutput:
        if position_ids is not None:
            options["position_ids"] = position_ids
        return CausalLMOutput(logits=self.states_head(self.model(input_ids=input_ids, **options)[0]))


def load_projection(checkpoint: Checkpoint, model: PreTrainedModel) -> Projection:
    """It runs on the host, a row at a time: it is small, and no row's bits then depend on another."""
    if isinstance(model, StatesModel) and model.score:
        return model.score
    layers = nn.Sequential()
    for layer in read_sentence_files(checkpoint).dense if checkpoint.head == "embed" else ():
        file = dense_weights(checkpoint, layer)
        state = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        linear = nn.Linear(layer.in_features, layer.out_features, bias="linear.bias" in state)
        linear.load_state_dict({name.removeprefix("linear."): values for name, values in state.items()})
        layers.extend([linear, getattr(nn, layer.activation)()])
    return layers.requires_grad_(False)


def _score_layer(classifier: PreTrainedModel) -> Projection:
    is_known = isinstance(classifier, GenericForSequenceClassification)
    weights = linear_weights(getattr(classifier, "score", None))
    if not weights or not (is_known or classifier.config.model_type in LAST_TOKEN_CLASSIFIERS):
        raise SetupError(
            f"{type(classifier).__name__} is not supported: its head is not a linear layer on the last token"
        )
    if not isinstance(weights, FloatWeights):
        return torch_linear(weights.to(torch.device("cpu")))
    bias = None if weights.bias is None else weights.bias.float().cpu()
    return partial(nn.functional.linear, weight=weights.values.float().cpu(), bias=bias)
