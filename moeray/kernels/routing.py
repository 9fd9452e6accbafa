"""The gate's rules in plain torch, which the reference back end and the trainable layer share."""

import torch
from torch import Tensor

from moeray.model.spec import GateSpec


def scores_of(logits: Tensor, spec: GateSpec) -> Tensor:
    return logits.softmax(-1) if spec.scores == "softmax" else logits.sigmoid()


def route(logits: Tensor, spec: GateSpec, bias: Tensor | None, top_k: int) -> tuple[Tensor, Tensor]:
    """Turns `logits` [rows, experts] into `Backend.gate`'s ids and weights [rows, top_k]."""
    scores = scores_of(logits, spec)
    merits = logits.detach()  # what the experts are ranked by
    if spec.bias == "choice" and bias is not None:
        merits = (scores + bias).detach()
    if spec.groups > 1:
        grouped = merits.view(len(logits), spec.groups, -1)
        losers = _ranking(grouped.topk(2).values.sum(-1))[:, spec.top_groups :, None]
        merits = grouped.scatter(1, losers.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    topk_ids = _ranking(merits)[:, :top_k]
    topk_weights = scores.gather(1, topk_ids)
    if spec.normalise:
        topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
    return topk_ids, topk_weights * spec.scale


def _ranking(merits: Tensor) -> Tensor:
    return merits.argsort(descending=True, stable=True)
