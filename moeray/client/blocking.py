"""The blocking client for a moeray server's gRPC port."""

from collections.abc import Generator, Sequence
from typing import Self, Unpack

import grpc
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeray.client import wire
from moeray.client.base import BaseClient
from moeray.client.options import ChatOptions, Options, Prompt
from moeray.client.requests import check_one_answer
from moeray.results import Generation, LayerOutput, Load, Rebalance, Status


class Client(BaseClient):
    """A client of the server at `address`: HOST:PORT, or tls://HOST:PORT.

    `timeout` bounds each call, in seconds. The keys default to MOERAY_API_KEY and MOERAY_ADMIN_KEY.
    Calls raise a `MoerayError` when they fail. Threads may share a client.
    """

    _grpc = grpc

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue text or token ids, or answer chat messages."""
        check_one_answer(options)
        return self.generate_many([prompt], **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        """Return the `n` answers to the first of `prompts`, then those to the next."""
        with self._translating_errors():
            return wire.decode_generations(self._generate(prompts, options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Generation]:
        """Like `generate`, a token at a time. Closing the generator cancels the request."""
        call = self._stream(prompt, options)
        try:
            with self._translating_errors():
                for response in call:
                    yield wire.decode_generation(response.generation)
        finally:
            call.cancel()

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """Return the tokens that `generate` would start from."""
        with self._translating_errors():
            return list(self._tokenize(prompt, options).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, with any special tokens."""
        with self._translating_errors():
            return str(self._detokenize(token_ids).text)

    def forward(self, layer: int, hidden_states: ArrayLike) -> LayerOutput:
        """Send `hidden_states` [rows, hidden] through one layer's gate and experts."""
        with self._translating_errors():
            return wire.decode_layer_output(self._forward(layer, hidden_states))

    def run_experts(
        self, layer: int, hidden_states: ArrayLike, experts: ArrayLike, weights: ArrayLike
    ) -> NDArray[np.float32]:
        """Sum each row's `experts` [rows, top_k] by their `weights`, with no gate."""
        with self._translating_errors():
            response = self._run_experts(layer, hidden_states, experts, weights)
            return wire.decode_tensor(response.output).copy()

    def status(self) -> Status:
        """Describe the model and the expert actors."""
        with self._translating_errors():
            return wire.decode_status(self._call_admin("GetStatus"))

    def load(self) -> Load:
        """Return how many tokens each expert has had."""
        with self._translating_errors():
            return wire.decode_load(self._call_admin("GetLoad"))

    def scale(self, actors: int) -> None:
        """Grow or shrink the pool while it serves. Returns when the experts have moved."""
        with self._translating_errors():
            self._call_admin("Scale", actors=actors)

    def drain(self, actor: int) -> None:
        """Move an actor's experts elsewhere and end it, which leaves the pool one smaller."""
        with self._translating_errors():
            self._call_admin("Drain", actor=actor)

    def rebalance(self, loads: ArrayLike | None = None, *, dry_run: bool = False) -> Rebalance:
        """Balance for `loads` [layers, experts], or by default for the recent load."""
        with self._translating_errors():
            response = self._call_admin("Rebalance", loads=loads, dry_run=dry_run)
            return wire.decode_rebalance(response)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
