"""`Format`, the unquantised `PLAIN` format, and the `Weight` that a format describes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from moeray.quant.small_floats import Code

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Part(NamedTuple):
    """The shape and type of one of the tensors that a matrix is stored as."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class TensorSource(Protocol):
    """A checkpoint's tensors, by name. `moeray.checkpoint.projections.Scope` is one."""

    def __contains__(self, name: str) -> bool: ...

    def read(
        self,
        name: str,
        *shape: int,
        types: tuple[torch.dtype, ...] = ...,
        expert: int | None = None,
    ) -> Tensor: ...


class Format(ABC):
    """A way of storing a matrix [outputs, inputs].

    Each has a single instance: a constant in its module, whose name is `name` in capitals.
    """

    name: str  # for messages. It is also the quant_method of a format that checkpoints come in.
    is_quantised = True
    inputs_multiple = 1  # what the number of inputs must be a multiple of

    # What the tuned kernels need to know.
    code: Code | None = None  # the small float that they decode, if the values are such
    int8_inputs = False  # they rotate and round the inputs too, and multiply integers

    @abstractmethod
    def parts(self, outputs: int, inputs: int, dtype: torch.dtype) -> dict[str, Part]:
        """The matrix's tensors, by their fields in `Weight`. `dtype` is the back end's."""

    @abstractmethod
    def size(self, parameters: int, outputs: int, itemsize: int) -> int:
        """The bytes, without padding, of matrices that have this many weights and rows in all."""

    @abstractmethod
    def expand(self, weight: Weight) -> Tensor:
        """The matrix as floats. This defines what the stored values mean."""

    def prepare_inputs(self, x: Tensor) -> Tensor:
        """What the reference multiplies an expanded matrix by, in place of the rows `x`."""
        return x

    def quantise(self, weight: Weight) -> Weight:
        """Converts a plain `weight`, in plain torch. `moeray.kernels.quantise` does so quickly."""
        raise NotImplementedError(f"Weights cannot be quantised to {self}.")

    @property
    def in_checkpoint(self) -> Format:
        """The format that a checkpoint has such weights in."""
        return self

    def unsupported_settings(self, quantization_config: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a config.json that ask for a variant which this format is not."""
        return {}

    def is_stored(self, source: TensorSource, name: str) -> bool:
        """Whether the projection `name` is stored in this format, so that `read` applies."""
        return False

    def read(self, source: TensorSource, name: str, outputs: int, inputs: int) -> Weight:
        """Reads the projection `name`, without its bias."""
        raise NotImplementedError(f"No checkpoint has a single projection in {self}.")

    def label(self, dtype: str) -> str:
        """What a user calls such weights, in a model that is computed in `dtype`."""
        return self.name

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Pickles it as its module's constant, so that it is the same object when it arrives."""
        return self.name.upper()


class Plain(Format):
    """Unquantised floats [outputs, inputs], with no scales."""

    name = "plain"
    is_quantised = False

    def parts(self, outputs: int, inputs: int, dtype: torch.dtype) -> dict[str, Part]:
        return {"values": Part((outputs, inputs), dtype)}

    def size(self, parameters: int, outputs: int, itemsize: int) -> int:
        return parameters * itemsize

    def expand(self, weight: Weight) -> Tensor:
        return weight.values

    def quantise(self, weight: Weight) -> Weight:
        return weight

    def read(self, source: TensorSource, name: str, outputs: int, inputs: int) -> Weight:
        return Weight(source.read(f"{name}.weight", outputs, inputs))

    def label(self, dtype: str) -> str:
        return dtype


PLAIN: Format = Plain()


@dataclass(frozen=True)
class Weight:
    """A projection's matrix and bias. Its `format` says what `values` and `scales` are."""

    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None
    format: Format = PLAIN

    def __post_init__(self) -> None:
        if self.format.is_quantised != (self.scales is not None):
            raise ValueError(f"Only quantised weights have scales, and this one is {self.format}.")

    def expand(self) -> Tensor:
        """The matrix [outputs, inputs] as floats."""
        return self.format.expand(self)


@dataclass(frozen=True)
class ExpertWeights:
    """The projections of an expert, or of a dense layer's MLP."""

    gate: Weight | None  # [width, hidden], if the activation is gated
    up: Weight  # [width, hidden]
    down: Weight  # [hidden, width]

    @property
    def projections(self) -> list[Weight]:
        """The projections that it has, in the order of its fields."""
        return [weight for weight in (self.gate, self.up, self.down) if weight]
