"""The body of /v1/completions."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from moeray.text.request import GenerationRequest
from router_service.api.openai.body import Body, Integer, Strings
from router_service.api.openai.unsupported import IN_A_COMPLETION

_Ids = Annotated[list[int], Field(fail_fast=True)]


def _kind(prompt: Any) -> str:
    match prompt:
        case [str(), *_]:
            return "texts"
        case [list(), *_]:
            return "batch"
    return "token_ids" if isinstance(prompt, list) else "text"


class CompletionBody(Body):
    unsupported = IN_A_COMPLETION

    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[_Ids, Tag("token_ids")]
        | Annotated[Strings, Tag("texts")]
        | Annotated[list[_Ids], Field(fail_fast=True), Tag("batch")],
        Discriminator(_kind),
    ]
    max_tokens: Integer | None = 16
    logprobs: Integer | None = None
    echo: bool | None = None

    def translate(self) -> GenerationRequest:
        batch: Any = self.prompt if _kind(self.prompt) in ("texts", "batch") else [self.prompt]
        first, *more = ({"text" if isinstance(p, str) else "token_ids": p} for p in batch)
        scores = {
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }
        return self._to_request(first | scores | {"more_prompts": more})
