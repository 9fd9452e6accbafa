"""Turns a request's prompts into checked tokens."""

import threading
from dataclasses import dataclass

from moeray.errors import ContextLengthExceeded, InvalidRequest
from moeray.text.chat.output_parser import Thinking
from moeray.text.request import GenerationRequest, Prompt
from moeray.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReadPrompt:
    tokens: list[int]
    thinking: Thinking | None = None  # if the answer may have reasoning
    opened: bool = False  # the prompt ends inside that reasoning


def read_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    request: GenerationRequest,
    limit: int,
    abandoned: threading.Event,
    add_special: bool = True,
) -> ReadPrompt:
    """It may have more than `limit` tokens, but if it has far more it is cut short."""
    if sum(map(bool, (prompt.text, prompt.messages, prompt.token_ids))) > 1:
        raise InvalidRequest("Give the prompt as only one of text, messages and token ids.")
    if prompt.text:
        return ReadPrompt(tokenizer.encode(prompt.text, limit, add_special, abandoned))
    if not prompt.messages:
        return ReadPrompt(prompt.token_ids)
    if not (template := tokenizer.template):
        raise InvalidRequest("This model has no chat template. Send text or token ids.")
    text, thinking = template.render(prompt.messages, request), template.thinking
    tokens = tokenizer.encode(text, limit, add_special=False, abandoned=abandoned)
    ending = text.rstrip()
    if thinking is None or ending.endswith(thinking.closing):
        return ReadPrompt(tokens)
    return ReadPrompt(tokens, thinking, ending.endswith(thinking.opening))


def check_fit(tokens: list[int], max_tokens: int | None, longest: int) -> None:
    """There must be room for one token of an answer, unless none is wanted."""
    if not tokens:
        raise InvalidRequest("The prompt is empty.")
    if len(tokens) + (max_tokens != 0) > longest:
        raise ContextLengthExceeded(len(tokens), longest)


def check_ids(tokens: list[int], vocab_size: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            raise InvalidRequest(f"Token id {token} is out of range 0 to {vocab_size - 1}.")
