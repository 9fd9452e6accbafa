"""The bodies of /tokenize and /detokenize, which are vLLM's extensions."""

from pydantic import Field

from router_service.api.openai.body import StrictModel
from router_service.api.openai.unsupported import IN_DETOKENIZE, IN_TOKENIZE


class TokenizeBody(StrictModel):
    """The body of /tokenize."""

    unsupported = IN_TOKENIZE

    prompt: str | None = None  # or else it is a chat's body
    add_special_tokens: bool = True


class DetokenizeBody(StrictModel):
    """The body of /detokenize."""

    unsupported = IN_DETOKENIZE

    tokens: list[int] = Field(fail_fast=True)
