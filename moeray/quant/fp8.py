"""Block-scaled FP8, in which DeepSeek-V3, MiMo and Qwen3 are published."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moeray.quant.formats import Format, Part, TensorSource, Weight
from moeray.quant.small_floats import Code

if TYPE_CHECKING:
    import torch
    from torch import Tensor

FP8_BLOCK = 128  # outputs and inputs that share a scale


class Fp8(Format):
    """Values are e4m3 [outputs, inputs], with a float scale for each 128 x 128 of them.

    `expand` also takes a scale for each 1 x 128, which the kernels do not.
    """

    name = "fp8"
    code = Code(bits=8, exponent_bits=4, block=FP8_BLOCK, scales="tile")

    def parts(self, outputs: int, inputs: int, dtype: torch.dtype) -> dict[str, Part]:
        import torch

        return {
            "values": Part((outputs, inputs), torch.float8_e4m3fn),
            "scales": Part((fp8_blocks(outputs), fp8_blocks(inputs)), torch.float32),
        }

    def size(self, parameters: int, outputs: int, itemsize: int) -> int:
        return parameters + 4 * parameters // FP8_BLOCK**2

    def expand(self, weight: Weight) -> Tensor:
        (outputs, inputs), scales = weight.values.shape, weight.scales
        assert scales is not None
        if len(scales) != outputs:
            scales = scales.repeat_interleave(FP8_BLOCK, 0)[:outputs]
        scales = scales.float().repeat_interleave(FP8_BLOCK, 1)[:, :inputs]
        return weight.values.float().mul_(scales)

    def unsupported_settings(self, quantization_config: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {"fmt": "e4m3", "activation_scheme": "dynamic"}
        required = defaults | {"weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
        given = {key: quantization_config.get(key, defaults.get(key)) for key in required}
        return {key: value for key, value in given.items() if value != required[key]}

    def is_stored(self, source: TensorSource, name: str) -> bool:
        return f"{name}.weight_scale_inv" in source

    def read(
        self,
        source: TensorSource,
        name: str,
        outputs: int,
        inputs: int,
        scale_rows: int | None = None,
    ) -> Weight:
        """Reads a projection. `scale_rows` is for one that has more than its outputs call for."""
        import torch

        values = source.read(f"{name}.weight", outputs, inputs, types=(torch.float8_e4m3fn,))
        shape = scale_rows or fp8_blocks(outputs), fp8_blocks(inputs)
        return Weight(values, source.read(f"{name}.weight_scale_inv", *shape), format=self)


FP8 = Fp8()


def fp8_blocks(size: int) -> int:
    """How many blocks cover `size` outputs or inputs."""
    return -(-size // FP8_BLOCK)
