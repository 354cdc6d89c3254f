"""Serves a model's recurrent mixers from the paged cache. Each device holds the state of its own mixers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from cachelib.arrays import Ints
from cachelib.batch import Batch
from cachelib.layout import CacheLayout
from cachelib.storage import PagedStorage, StatePool
from cachelib.transfer import upload
from workers.kernels.delta_net import RUN_COLUMNS, StateTables, state_arrays
from workers.kernels.gpu.graph_inputs import ArraySpec
from workers.kernels.interface import Kernels
from workers.models.recurrent.delta_net import DeltaMixer, load_delta_nets
from workers.models.recurrent.mixers import (
    GroupedMixer,
    RunGroup,
    TracedMixer,
    decoding_group,
    group_runs,
    is_plain_decoding,
    trace_mixers,
)

MAX_GRAPH_STATES = 1024  # more than a GPU holds of a real model's
MAX_GROUPED_GRAPH_STATES = 64  # here spare runs cost as much as real ones, and with more the launches matter little
ARRAY_NAMES = [f"state_{name}" for name in StateTables._fields]


class RecurrentLayers:
    def __init__(self, model: PreTrainedModel, kernels: Kernels) -> None:
        """The model is left as it is until `wrap`."""
        traced_mixers = trace_mixers(model)
        delta_nets = load_delta_nets(traced_mixers, kernels)
        self._mixers: dict[TracedMixer, DeltaMixer | GroupedMixer] = {}
        units_by_device: dict[int, int] = {}
        for traced in traced_mixers:
            first_unit = units_by_device.get(traced.device, 0)
            if traced in delta_nets:
                self._mixers[traced] = DeltaMixer(traced.module, *delta_nets[traced], first_unit)
            else:
                self._mixers[traced] = GroupedMixer(traced, first_unit)
            units_by_device[traced.device] = self._mixers[traced].end_unit
        self.state_units = max(units_by_device.values(), default=0)
        self.devices = tuple(units_by_device)
        self._has_groups = len(delta_nets) < len(traced_mixers)
        # For the pass in progress, by device.
        self._pools: Mapping[int, StatePool] = {}
        self._tables: dict[int, StateTables] = {}
        self._groups: dict[int, list[RunGroup]] = {}
        self._groups_are_from_host = False

    def wrap(self) -> None:
        for traced in self._mixers:
            traced.module.forward = partial(self._mix, traced)

    def arrays(self, batch: Batch) -> dict[str, Ints]:
        """What each device needs to know of a step."""
        if not batch.states:
            return {}
        return dict(zip(ARRAY_NAMES, state_arrays(batch.counts, batch.states), strict=True))

    def array_specs(self, layout: CacheLayout) -> dict[str, ArraySpec]:
        """Their sizes in a graph. A blank step has no runs, so it changes no sequence's state."""
        if not self._mixers:
            return {}
        max_rows = MAX_GROUPED_GRAPH_STATES if self._has_groups else MAX_GRAPH_STATES
        runs = ArraySpec(shape=lambda size: (min(size, max_rows), RUN_COLUMNS))
        pages = ArraySpec(shape=lambda size: (min(size, max_rows), layout.state_pages))
        return dict(zip(ARRAY_NAMES, [ArraySpec(shape=lambda _: (1,)), runs, pages, pages], strict=True))

    def can_replay(self, batch: Batch) -> bool:
        """A grouped mixer's launches depend on the lengths of the runs, so a graph holds only plain decoding."""
        return not self._has_groups or is_plain_decoding(batch)

    @contextmanager
    def running(self, storage: PagedStorage, batch: Batch) -> Iterator[None]:
        """Around a pass. Within it, each device must `receive` the step's arrays before its layers run."""
        self._pools, self._groups_are_from_host = storage.states, not self.can_replay(batch)
        try:
            if self._groups_are_from_host:
                self._groups = {device: group_runs(batch, pool) for device, pool in self._pools.items()}
            yield
        finally:
            self._pools, self._tables, self._groups = {}, {}, {}  # or they would keep a trial's storage alive

    def receive(self, device: int, arrays: Mapping[str, torch.Tensor]) -> None:
        """The arrays are on the device, and may be padded. This can be recorded."""
        if device not in self._pools:
            return
        self._tables[device] = StateTables(*(arrays[name] for name in ARRAY_NAMES))
        if self._has_groups and not self._groups_are_from_host:
            self._groups[device] = [decoding_group(self._tables[device], self._pools[device])]

    def send(self, arrays: Mapping[str, Ints]) -> None:
        """Uploads the arrays to every device, for a pass that has no stages to do so."""
        for device, pool in self._pools.items():
            self.receive(device, {name: upload(array, pool.units.device) for name, array in arrays.items()})

    def _mix(self, traced: TracedMixer, hidden_states: torch.Tensor, *_: Any, **flat: Any) -> torch.Tensor:
        """`hidden_states` is [1, tokens, width]. The other arguments describe the flat batch, and are dropped."""
        mixer, pool = self._mixers[traced], self._pools[traced.device]
        if isinstance(mixer, DeltaMixer):
            return mixer.mix(hidden_states[0], pool, self._tables[traced.device])[None]
        return mixer.mix(hidden_states[0], pool, self._groups[traced.device])[None]
