"""What a gate did in one forward pass, and the losses that push it towards an even load."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeray.kernels.routing import scores_of
from moeray.model.spec import GateSpec


@dataclass(frozen=True)
class Routing:
    """What a gate chose in one forward pass, for the tokens that are not padding."""

    logits: Tensor  # [tokens, experts]
    topk_ids: Tensor  # [tokens, top_k]
    lost_its_graph: bool = False

    def load(self) -> Tensor:
        """Counts the tokens [experts] that went to each expert."""
        return torch.bincount(self.topk_ids.flatten(), minlength=self.logits.shape[1])

    def aux_loss(self, gate: GateSpec) -> Tensor:
        """The Switch loss: experts x sum of (fraction of assignments x mean probability)."""
        scores = scores_of(self._differentiable_logits(), gate)
        probabilities = (scores / (scores.sum(1, keepdim=True) + 1e-20)).sum(0) / self._tokens
        fractions = self.load().to(scores.dtype) / (self._tokens * self.topk_ids.shape[1])
        return len(fractions) * (fractions * probabilities).sum()

    def z_loss(self) -> Tensor:
        return self._differentiable_logits().logsumexp(1).square().sum() / self._tokens

    @property
    def _tokens(self) -> int:
        return max(len(self.logits), 1)

    def _differentiable_logits(self) -> Tensor:
        if self.lost_its_graph and torch.is_grad_enabled():
            raise RuntimeError(
                "The last forward pass ran without gradients, so this loss would train nothing. "
                "With activation checkpointing, pass use_reentrant=False."
            )
        return self.logits
