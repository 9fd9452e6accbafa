"""Runs linear layers and random experts on a back end."""

import numpy as np
import torch

from moeray.kernels.devices import element_type
from moeray.kernels.grouping import group_assignments
from moeray.model.spec import Activation, ExpertSpec
from moeray.quant.formats import PLAIN, ExpertWeights, Weight
from moeray.quant.fp8 import FP8
from tests.support.backends import blank
from tests.support.quantise import random_fp8, random_mxfp4

CLAMPED = Activation(slope=1.702, limit=0.8, offset=1.0)


def linear(backend, x, weight, bias=None):
    out = blank(backend, len(x), len(weight))
    backend.linear(backend.device.copy(x), backend.pack(weight, bias), out)
    return out.cpu()


def new_bank(backend, spec, experts):
    slots = {}
    for number, expert in enumerate(experts):
        slots[number] = backend.device.empty(backend.expert_bytes(spec), dtype=torch.uint8).zero_()
        backend.pack_expert(spec, expert, slots[number])
    return backend.new_bank(spec, slots)


def mix(backend, spec, experts, x, topk_ids, weights, actors):
    bank, x = new_bank(backend, spec, experts), backend.device.copy(x)
    holds = np.arange(spec.count) % actors == np.arange(actors)[:, None]
    grouping, parts = group_assignments(topk_ids, holds, np.ones(actors)), []
    for groups in grouping.groups.values():
        parts.append(np.empty((len(groups.tokens), spec.hidden), element_type(backend.dtype)))
        backend.run_experts(backend.to_host(x), groups, bank, parts[-1])
    out = blank(backend, *x.shape)
    backend.combine(parts, grouping.rows, backend.device.copy(weights), out)
    return out.cpu()


def random_layer(rows, hidden, width, format=PLAIN, bias=False):
    """The arguments of `mix`, and the same with the experts plainly expanded."""

    def projection(outputs, inputs):
        offsets = torch.randn(outputs) if bias else None
        if format is PLAIN:
            return [Weight(torch.randn(outputs, inputs) * inputs**-0.5, bias=offsets)] * 2
        codes, scales, values = (random_fp8 if format is FP8 else random_mxfp4)(outputs, inputs)
        return Weight(codes, scales, offsets, format), Weight(values, bias=offsets)

    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    pairs = [[projection(*shape) for shape in shapes] for _ in range(4)]
    topk_ids = torch.tensor([0, 1, 3])[
        torch.rand(rows, 3).argsort()[:, :2]
    ]  # expert 2 gets nothing
    batch = torch.randn(rows, hidden), topk_ids.int().numpy(), torch.rand(rows, 2)
    return [
        (
            ExpertSpec(4, 2, hidden, width, kind, bias, CLAMPED if bias else Activation()),
            [ExpertWeights(*(pair[side] for pair in expert)) for expert in pairs],
            *batch,
        )
        for side, kind in enumerate([format, PLAIN])
    ]
