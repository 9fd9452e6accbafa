"""Turns a request's prompts into checked tokens."""

import threading
from dataclasses import dataclass

from moeray.errors import ContextLengthExceeded, InvalidRequest
from moeray.text.chat.output_parser import ReasoningMarkers
from moeray.text.request import GenerationRequest, Prompt
from moeray.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt's token ids, and what its chat template means for the answer."""

    token_ids: list[int]
    reasoning_markers: ReasoningMarkers | None = None  # if the answer may have reasoning
    ends_in_reasoning: bool = False  # the template has already opened it


def tokenize_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    request: GenerationRequest,
    limit: int,
    cancelled: threading.Event,
    add_special: bool = True,
) -> TokenizedPrompt:
    """It may have more than `limit` tokens, but if it has far more it is cut short."""
    if len([form for form in (prompt.text, prompt.messages, prompt.token_ids) if form]) > 1:
        raise InvalidRequest("Give the prompt as only one of text, messages and token ids.")
    if prompt.text:
        return TokenizedPrompt(tokenizer.encode(prompt.text, limit, add_special, cancelled))
    if not prompt.messages:
        return TokenizedPrompt(prompt.token_ids)
    if not (template := tokenizer.template):
        raise InvalidRequest("This model has no chat template. Send text or token ids.")
    text = template.render(prompt.messages, request)
    reasoning_markers = template.reasoning_markers
    tokens = tokenizer.encode(text, limit, add_special=False, cancelled=cancelled)
    ending = text.rstrip()
    if reasoning_markers is None or ending.endswith(reasoning_markers.closing):
        return TokenizedPrompt(tokens)
    return TokenizedPrompt(tokens, reasoning_markers, ending.endswith(reasoning_markers.opening))


def check_fit(tokens: list[int], max_tokens: int | None, max_model_len: int) -> None:
    """There must be room for one token of an answer, unless none is wanted."""
    if not tokens:
        raise InvalidRequest("The prompt is empty.")
    needed = len(tokens) if max_tokens == 0 else len(tokens) + 1
    if needed > max_model_len:
        raise ContextLengthExceeded(len(tokens), max_model_len)


def check_ids(tokens: list[int], vocab_size: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            raise InvalidRequest(f"Token id {token} is out of range 0 to {vocab_size - 1}.")
