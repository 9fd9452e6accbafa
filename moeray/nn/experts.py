"""Experts with stacked weights. Each runs on its own tokens alone, forward and backward."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from moeray.kernels.grouping import group_assignments
from moeray.model.spec import ActivationKind, ExpertSpec

_aten: Any = torch.ops.aten


class Experts(nn.Module):
    """A layer's experts, with stacked weights. For SwiGLU, `up` has gate rows, then up rows."""

    def __init__(self, spec: ExpertSpec, **factory_kwargs: Any) -> None:
        super().__init__()
        self.spec = spec

        def stacked(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(spec.count, *shape, **factory_kwargs))

        self.up, self.down = stacked(spec.up_rows, spec.hidden), stacked(spec.hidden, spec.width)
        self.up_bias = stacked(spec.up_rows) if spec.bias else None
        self.down_bias = stacked(spec.hidden) if spec.bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each expert as `nn.Linear` would."""
        for weight, bias in (self.up, self.up_bias), (self.down, self.down_bias):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Sends each row of `x` to its `topk_ids` [rows, top_k], and adds up by `topk_weights`."""
        holds = np.ones((1, self.spec.count), np.bool_)
        grouping = group_assignments(topk_ids.int().contiguous().cpu().numpy(), holds, np.ones(1))
        order = torch.from_numpy(grouping.rows.ravel().argsort()).to(x.device)
        tokens, row_weights = order // topk_ids.shape[1], topk_weights.flatten()[order, None]
        kind, device = self.spec.activation.kind, x.device.type
        if torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        elif x.dtype != self.up.dtype:
            raise TypeError(f"The input is {x.dtype}, but the layer is {self.up.dtype}.")
        parameters = self.up, self.up_bias, self.down, self.down_bias
        with torch.autocast(device, enabled=False):
            out: Tensor = _grouped_experts(
                x, row_weights, *parameters, tokens, grouping.counts.tolist(), kind
            )
        return out


class _GroupedExperts(torch.autograd.Function):
    """The experts' forward and backward passes, one expert at a time.

    Each is finished while its rows are in the cache, and writes its gradients in place.
    Autograd would make a gradient of the whole input for each expert, and then copy all of theirs.
    `pre` is an expert's pre-activation, and `d_x` is the gradient of `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        row_weights: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        tokens: Tensor,
        counts: list[int],
        kind: ActivationKind,
    ) -> Tensor:
        out, pres = torch.zeros_like(x, dtype=row_weights.dtype), []
        for expert, rows, row_weight in _groups(counts, tokens, row_weights):
            pre = _linear(x.index_select(0, rows), up, up_bias, expert)
            output = _linear(_activate(kind, pre), down, down_bias, expert)
            out.index_add_(0, rows, output * row_weight)
            if any(ctx.needs_input_grad):
                pres.append(pre)
        ctx.counts, ctx.kind = counts, kind
        ctx.save_for_backward(x, row_weights, up, up_bias, down, down_bias, tokens, *pres)
        return out.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, row_weights, up, up_bias, down, down_bias, tokens, *pres = ctx.saved_tensors
        d_x = torch.zeros_like(x, dtype=row_weights.dtype)
        d_row_weights = torch.empty_like(row_weights)
        idle = [expert for expert, count in enumerate(ctx.counts) if not count]
        d_up, d_up_bias, d_down, d_down_bias = (
            _gradient_for(parameter, idle) if needed else None
            for parameter, needed in zip(
                (up, up_bias, down, down_bias), ctx.needs_input_grad[2:], strict=False
            )
        )
        groups = _groups(ctx.counts, tokens, row_weights, d_row_weights)
        with torch.autocast(x.device.type, enabled=False):
            for (expert, rows, row_weight, d_row_weight), pre in zip(groups, pres, strict=True):
                d_rows, inner = d_out.index_select(0, rows), _activate(ctx.kind, pre)
                d_inner = d_rows @ down[expert].to(x.dtype)  # as if the weight were 1
                torch.sum(
                    d_inner * inner, 1, keepdim=True, dtype=row_weight.dtype, out=d_row_weight
                )
                if down_bias is not None:
                    d_row_weight += d_rows @ down_bias[expert, :, None].to(x.dtype)
                d_pre = _activation_backward(ctx.kind, d_inner.mul_(row_weight), pre)
                _fill(d_down, d_down_bias, expert, d_rows.mul_(row_weight), inner)
                _fill(d_up, d_up_bias, expert, d_pre, x.index_select(0, rows))
                d_x.index_add_(0, rows, (d_pre @ up[expert].to(x.dtype)).to(d_x.dtype))
        return d_x, d_row_weights, d_up, d_up_bias, d_down, d_down_bias, None, None, None


_grouped_experts: Any = _GroupedExperts.apply


def _groups(counts: list[int], *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Each expert that has rows, with its part of each of `tensors`."""
    parts = zip(range(len(counts)), *(tensor.split(counts) for tensor in tensors), strict=True)
    return (part for part, count in zip(parts, counts, strict=True) if count)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    offsets = None if bias is None else bias[expert].to(x.dtype)
    return functional.linear(x, weight[expert].to(x.dtype), offsets)


def _activate(kind: ActivationKind, pre: Tensor) -> Tensor:
    if kind == "swiglu":
        gate, up = pre.chunk(2, 1)
        return functional.silu(gate).mul_(up)
    return pre.relu() if kind == "relu" else functional.gelu(pre)


def _activation_backward(kind: ActivationKind, d_inner: Tensor, pre: Tensor) -> Tensor:
    if kind == "swiglu":
        gate, up = pre.chunk(2, 1)
        return torch.cat(
            [_aten.silu_backward(d_inner * up, gate), functional.silu(gate).mul_(d_inner)], 1
        )
    d_pre: Tensor = d_inner * (pre > 0) if kind == "relu" else _aten.gelu_backward(d_inner, pre)
    return d_pre


def _gradient_for(parameter: Tensor, idle: list[int]) -> Tensor:
    """Allocates a gradient, in which only the `idle` experts' parts are set, to zero."""
    gradient = torch.empty_like(parameter)
    gradient[idle] = 0
    return gradient


def _fill(
    d_weight: Tensor | None, d_bias: Tensor | None, expert: int, d_out: Tensor, x: Tensor
) -> None:
    """Writes one expert's part of a linear layer's gradients, where they are wanted."""
    if d_bias is not None:
        d_bias[expert] = d_out.sum(0)
    if d_weight is not None and d_weight.dtype == x.dtype:
        torch.mm(d_out.T, x, out=d_weight[expert])
    elif d_weight is not None:
        d_weight[expert] = d_out.T @ x
