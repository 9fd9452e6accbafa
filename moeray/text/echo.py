"""Recovers a prompt's text and its tokens' offsets, for a completion's echo and logprobs."""

from dataclasses import dataclass
from functools import partial

from moeray.text.detokenizer import TextOffsets
from moeray.text.request import MAX_VALUES, GenerationRequest, Prompt
from moeray.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptText:
    """A prompt's tokens, and the text that a completion echoes for it."""

    tokens: list[int]
    echo: str = ""
    offsets: tuple[int, ...] = ()  # of each token in `echo`, if logprobs are wanted


def read_prompt_texts(
    tokenizer: Tokenizer, request: GenerationRequest, echo: bool
) -> list[PromptText]:
    with_offsets = request.logprobs is not None
    return [_read(tokenizer, prompt, echo, with_offsets) for prompt in request.prompts]


def _read(tokenizer: Tokenizer, prompt: Prompt, echo: bool, with_offsets: bool) -> PromptText:
    tokens = prompt.token_ids or tokenizer.encode(prompt.text, MAX_VALUES, add_special=True)
    if not echo:
        return PromptText(tokens)
    text = prompt.text or tokenizer.decode(tokens, special=True)
    if not with_offsets:
        return PromptText(tokens, text)
    if prompt.text:
        return PromptText(tokens, text, tuple(tokenizer.offsets(text)))
    offsets = TextOffsets(partial(tokenizer.decode, special=True), [])
    return PromptText(tokens, text, tuple(map(offsets.push, tokens)))
