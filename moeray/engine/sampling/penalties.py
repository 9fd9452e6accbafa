"""What a request adds to the logits, or takes from them, before a token is drawn."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray


class Penalties:
    """One sequence's logit bias and penalties.

    The repetition penalty is transformers', and counts the prompt. The other two are OpenAI's.
    """

    def __init__(
        self,
        vocab_size: int,
        prompt: Sequence[int],
        bias: Mapping[int, float],
        repetition: float,
        presence: float,
        frequency: float,
    ) -> None:
        self._repetition = repetition
        self._presence = presence
        self._frequency = frequency
        self._seen = np.zeros(vocab_size, np.bool_)
        self._seen[prompt] = True
        self._generated: set[int] = set()
        self._offsets = np.zeros(vocab_size, np.float32)
        self._offsets[list(bias)] = list(bias.values())

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        logits = logits.copy()
        if self._repetition != 1:
            seen = logits[self._seen]
            logits[self._seen] = np.where(
                seen < 0, seen * self._repetition, seen / self._repetition
            )
        logits += self._offsets
        return logits

    def record(self, token: int) -> None:
        presence = 0 if token in self._generated else self._presence
        self._offsets[token] -= self._frequency + presence
        self._generated.add(token)
        self._seen[token] = True
