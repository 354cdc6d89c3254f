"""What the fused and the transformers runner share: one flat batch, attention from the paged KV cache, and stages.

A stage is one device's run of layers. It gets its step's metadata straight from the host, and from the stage
before it only tensors with a row for each token. So with several steps in flight, all devices work at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.images import NUM_AXES
from cachelib.layout import CacheLayout
from cachelib.storage import PagedStorage
from cachelib.transfer import upload
from workers.kernels.gpu.graph_inputs import ArraySpec
from workers.kernels.gpu.graphs import Forward, GraphInputs, Recorder, StepGraphs
from workers.kernels.interface import AttentionLayer, Kernels
from workers.kernels.plan import AttentionPlan, plan_attention, plan_cross_attention
from workers.models.encoders.image_cache import ImageFeatures
from workers.models.runners.base import ModelRunner

ArraySpecs = Callable[[CacheLayout], Mapping[str, ArraySpec]]


@dataclass(frozen=True)
class Step:
    storage: PagedStorage
    plans: list[AttentionPlan]  # by group of layers
    num_tokens: int
    arrays: Mapping[str, Ints] = field(default_factory=dict)  # what the layers read besides, as in `array_specs`
    may_use_graphs: bool = True


class Stage:
    def __init__(self, device: torch.device, kernels: Kernels, forward: Forward) -> None:
        self.device, self._kernels, self._forward = device, kernels, forward
        self._make_graphs: Callable[[CacheLayout], StepGraphs] | None = None
        # The cache's dtype may change how layers are grouped, and how many pages a recurrent state takes.
        self._graphs: dict[tuple[tuple[int, ...], int], StepGraphs] = {}

    @property
    def uses_graphs(self) -> bool:
        return self._make_graphs is not None and not any(graphs.has_failed for graphs in self._graphs.values())

    def use_graphs(self, specs: ArraySpecs, warn: Callable[[str], None], make_recorder: Callable[[], Recorder]) -> None:
        def make_graphs(layout: CacheLayout) -> StepGraphs:
            return StepGraphs(self._forward, self.device, self._kernels.tiling, specs(layout), warn, make_recorder)

        self._make_graphs = make_graphs

    def drop_graphs(self) -> None:
        self._make_graphs, self._graphs = None, {}

    def run(self, step: Step, hidden: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The outputs are valid until the next run."""
        layers, number = step.storage.layout.layers, self.device.index or 0
        plans = {
            index: step.plans[index]
            for index, group in enumerate(step.storage.layout.groups)
            if any(layers[layer].device == number for layer in group.layers)
        }
        if self._make_graphs and step.may_use_graphs:
            key = tuple(plans), step.storage.layout.state_pages
            if key not in self._graphs:
                self._graphs[key] = self._make_graphs(step.storage.layout)
            outputs = self._graphs[key].run(step.storage, step.num_tokens, plans, step.arrays, hidden)
            if outputs is not None:
                return outputs
        inputs = GraphInputs(
            {group: self._kernels.prepare(plan, self.device) for group, plan in plans.items()},
            {name: upload(array, self.device, torch.int32) for name, array in step.arrays.items()},
            tuple(tensor.to(self.device) for tensor in hidden),
        )
        return self._forward(step.storage, inputs)


class FlatRunner(ModelRunner):
    path = "flat"
    attention_layers: list[AttentionLayer]
    attention_chunk: int | None = None  # if its layers with a window have chunked attention

    def __init__(self, model: PreTrainedModel, kernels: Kernels, images: ImageFeatures | None) -> None:
        super().__init__(model)
        self.kernels, self.images = kernels, images
        self._bidirectional_layers = images.tower.bidirectional_layers if images else ()
        self.stages: list[Stage] = []

    @property
    def attention(self) -> str:
        return self.kernels.name + ("+graphs" if any(stage.uses_graphs for stage in self.stages) else "")

    def array_specs(self, layout: CacheLayout) -> Mapping[str, ArraySpec]:
        return {}

    def use_graphs(self, warn: Callable[[str], None], make_recorder: Callable[[], Recorder]) -> None:
        for stage in self.stages:
            stage.use_graphs(self.array_specs, warn, make_recorder)

    def drop_graphs(self) -> None:
        for stage in self.stages:
            stage.drop_graphs()

    def _adopt_layers(self, layers: list[AttentionLayer], stored: list[AttentionLayer], dtype: torch.dtype) -> None:
        """`stored` are those with keys and values of their own."""
        for layer in layers:
            self.kernels.check_attention(layer)
        self.attention_layers = layers
        window = max((layer.window or 0 for layer in layers), default=0)
        shapes, is_bidirectional = tuple(layer.shape for layer in stored), bool(self._bidirectional_layers)
        self.layout = CacheLayout(
            shapes, dtype, window, is_int16=self.kernels.has_int16_cache, has_bidirectional_images=is_bidirectional
        )

    def _adopt_stages(self, forwards: Mapping[torch.device, Forward]) -> None:
        self.stages = [Stage(device, self.kernels, forward) for device, forward in forwards.items()]
        self.devices = list(forwards)

    def _plan(self, storage: PagedStorage, batch: Batch) -> list[AttentionPlan]:
        plans = []
        for index, group in enumerate(storage.layout.groups):
            if group.attention_type == "cross":
                plans.append(plan_cross_attention(batch, index, self.kernels.tiling))
            else:
                chunk = self.attention_chunk if group.attention_type == "window" else None
                is_causal = batch.last_keys is not None and group.attention_type not in self._bidirectional_layers
                seen = replace(batch, last_keys=None) if is_causal else batch
                plans.append(plan_attention(seen, index, self.kernels.tiling, chunk))
        return plans

    def _axis_positions(self, batch: Batch) -> torch.Tensor:
        """[axes, 1, tokens], as a rotary embedding with several axes takes them."""
        positions = np.tile(batch.positions, (NUM_AXES, 1)) if batch.axis_positions is None else batch.axis_positions
        return upload(positions, self.device, torch.long)[:, None]

    def _run_stages(self, step: Step, hidden: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for stage in self.stages:
            hidden = stage.run(step, hidden)
        return hidden
