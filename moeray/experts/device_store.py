"""Memory for packed experts on a GPU. Unlike an `ExpertStore`, it belongs to one actor."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from moeray.errors import StartupError
from moeray.experts.address import StoreAddress
from moeray.experts.store import Slots
from moeray.kernels.devices import Device

_PATIENCE_SECONDS = 10


class DeviceStore:
    """One process's experts on a GPU, each in a tensor of its own.

    That process takes orders in sequence, so none can be outdated and versions do not matter.
    """

    def __init__(self, slot_bytes: int, device: Device) -> None:
        self.address = StoreAddress(f"gpu-{secrets.token_hex(8)}", path="")
        self._slot_bytes = slot_bytes
        self._device = device
        self._slots: dict[int, Tensor] = {}

    def slot(self, index: int) -> Tensor:
        return self._slots[index]

    @contextmanager
    def filling(self, slots: Slots, version: int) -> Iterator[None]:
        """An actor that has just been ended may still have its memory, so this waits a while."""
        wanted = sorted({*np.flatnonzero(slots).tolist()} - self._slots.keys())
        deadline = time.monotonic() + _PATIENCE_SECONDS
        size = self._slot_bytes
        while True:
            try:
                self._slots |= {n: self._device.empty(size, dtype=torch.uint8) for n in wanted}
                break
            except StartupError:
                if time.monotonic() > deadline:
                    raise
            torch.cuda.empty_cache()
            time.sleep(0.5)
        yield

    def keep_only(self, slots: Slots, version: int) -> None:
        self._slots = {index: slot for index, slot in self._slots.items() if slots[index]}
        torch.cuda.empty_cache()  # the GPU's other processes may need the memory
