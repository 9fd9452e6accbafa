"""The experts that one process can run."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeray.checkpoint.experts import read_expert
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.checkpoint.tensors import ServedCheckpoint
from moeray.experts.address import ExpertMask, StoreAddress
from moeray.experts.device_store import DeviceStore
from moeray.experts.store import ExpertStore
from moeray.kernels.devices import element_type
from moeray.kernels.grouping import work_of
from moeray.kernels.interface import AnyBackend, Groups, Rows, warm_up_sizes
from moeray.kernels.quantise import quantise_expert
from moeray.kernels.slots import PlainSlots
from moeray.machine import release_freed_memory
from moeray.model.spec import MoESpec


class _LayerExperts(NamedTuple):
    """The experts of one layer that a shard runs."""

    ids: frozenset[int] = frozenset()
    bank: object = None  # in the back end's own layout


class Shard:
    """Some of a model's experts on one device. It loads them into a store, and runs them."""

    def __init__(
        self,
        spec: MoESpec,
        backend: AnyBackend,
        stores: Sequence[StoreAddress] = (),
        on_device: bool = False,
    ) -> None:
        """Unless its weights are `on_device`, it joins one of the host's `stores` or makes one."""
        self.spec = spec
        self.backend = backend
        self.row_type = element_type(backend.dtype)
        self.work = 0
        self.busy_seconds = 0.0
        slot_bytes = backend.expert_bytes(spec.experts)
        self.store: DeviceStore | ExpertStore
        if on_device:
            self.store = DeviceStore(slot_bytes, backend.device)
        else:
            self.store = ExpertStore(math.prod(spec.grid), slot_bytes, stores)
        self._layers = [_LayerExperts()] * len(spec.moe_layers)
        self._running = threading.Lock()

    def load(
        self,
        pinned: PinnedCheckpoint,
        experts: ExpertMask,
        version: int,
        is_abandoned: Callable[[], bool] | None = None,
    ) -> None:
        """Read `experts`, and nothing else, from the checkpoint. Hops go on meanwhile."""
        checkpoint = ServedCheckpoint(pinned)
        with self.store.filling(experts.ravel(), version):
            for layer, expert in np.argwhere(experts).tolist():
                if is_abandoned and is_abandoned():
                    raise InterruptedError("The load is no longer wanted.")
                weights = read_expert(checkpoint, self.spec, layer, expert)
                weights = quantise_expert(weights, self.spec.experts.format)
                self.backend.pack_expert(self.spec.experts, weights, self._slot(layer, expert))
                checkpoint.confirm()
        release_freed_memory()

    def hold(self, experts: ExpertMask) -> None:
        """Serve exactly `experts`, which are in the store. On return no hop uses any other."""
        layers = list(self._layers)
        for layer, row in enumerate(experts):
            ids = frozenset(row.nonzero()[0].tolist())
            if not ids:
                layers[layer] = _LayerExperts()
            elif ids != layers[layer].ids:
                slots = {expert: self._slot(layer, expert) for expert in ids}
                layers[layer] = _LayerExperts(ids, self.backend.new_bank(self.spec.experts, slots))
        with self._running:
            self._layers = layers
            self.backend.clear_captures()

    def use(self, backend: AnyBackend) -> None:
        """Change to a back end that differs only in its threads."""
        with self._running:
            self.backend = backend

    def clear_captures(self) -> None:
        with self._running:
            self.backend.clear_captures()

    def run(
        self, layer: int, hidden: Rows, groups: Groups, out: Rows, key: Hashable = None
    ) -> float:
        """Fill `out` [assignments, hidden] from `hidden` [tokens, hidden]. Returns the seconds.

        Hops with the same `key` come in the same arrays and on the same thread, so a CPU can replay
        them. That keeps the arrays alive until `clear_captures`.
        """
        with self._running:
            start = time.perf_counter()
            held, bank = self._layers[layer]
            if not held.issuperset(groups.sizes[:, 0].tolist()):
                raise LookupError(f"Asked for an expert of layer {layer} that is not held here.")
            work = partial(self.backend.run_experts, hidden, groups, bank, out)
            self.backend.run_captured(None if key is None else (layer, key), work)
            seconds = time.perf_counter() - start
            self.work += work_of(groups)
            self.busy_seconds += seconds
            return seconds

    def _slot(self, layer: int, expert: int) -> Tensor:
        return self.store.slot(layer * self.spec.experts.count + expert)


def warm_up(spec: MoESpec, backend: AnyBackend, step_tokens: int) -> None:
    """Compile an actor's kernels, or read them from disk, before any hop has to wait for that."""
    experts, plain = spec.experts, PlainSlots(spec.experts, backend.dtype)
    slot = backend.device.empty(backend.expert_bytes(experts), dtype=torch.uint8).zero_()
    backend.pack_expert(experts, plain.view(torch.zeros(plain.size, dtype=torch.uint8)), slot)
    bank = backend.new_bank(experts, {0: slot})
    for rows in warm_up_sizes(backend, step_tokens * experts.top_k):
        out = np.zeros((rows, spec.hidden), element_type(backend.dtype))
        groups = Groups(np.array([[0, rows]], np.int32), np.zeros(rows, np.int32))
        backend.run_experts(out[:step_tokens].copy(), groups, bank, out)
