"""The body of /v1/completions."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from moeray.text.request import GenerationRequest
from router_service.api.openai.body import Body, Integer, Json, Strings
from router_service.api.openai.unsupported import IN_A_COMPLETION

_TokenIds = Annotated[list[int], Field(fail_fast=True)]


def _prompt_kind(prompt: Any) -> str:
    """Tells the four forms of `prompt` apart, so that an error speaks of the intended one."""
    match prompt:
        case [str(), *_]:
            return "texts"
        case [list(), *_]:
            return "batch"
    return "token_ids" if isinstance(prompt, list) else "text"


class CompletionBody(Body):
    """The body of a text completion request."""

    unsupported = IN_A_COMPLETION

    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[_TokenIds, Tag("token_ids")]
        | Annotated[Strings, Tag("texts")]
        | Annotated[list[_TokenIds], Field(fail_fast=True), Tag("batch")],
        Discriminator(_prompt_kind),
    ]
    max_tokens: Integer | None = 16
    logprobs: Integer | None = None
    echo: bool | None = None

    def translate(self) -> GenerationRequest:
        prompts: Any = self.prompt
        if _prompt_kind(prompts) in ("text", "token_ids"):
            prompts = [prompts]
        first, *more = map(_prompt_fields, prompts)
        fields = {
            **first,
            "more_prompts": more,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }
        return self._to_request(fields)


def _prompt_fields(prompt: str | list[int]) -> Json:
    if isinstance(prompt, str):
        return {"text": prompt}
    return {"token_ids": prompt}
