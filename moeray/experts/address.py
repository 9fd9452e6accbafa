"""How processes name experts and stores to each other. It loads no torch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ExpertMask = NDArray[np.bool_]  # [MoE layers, experts], a set of experts


@dataclass(frozen=True)
class StoreAddress:
    """Where another process of the node can open a store."""

    name: str
    path: str  # through one process that has it open
