"""Recovers a prompt's text and its tokens' offsets, for a completion's echo and logprobs."""

from dataclasses import dataclass

from moeray.text.detokenizer import TextOffsets
from moeray.text.request import MAX_VALUES, GenerationRequest, Prompt
from moeray.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptText:
    """What a completion's text and its offsets need to know of its prompt."""

    tokens: list[int]
    echo: str = ""
    offsets: tuple[int, ...] = ()  # of each token in `echo`, if logprobs are wanted


def read_prompt_texts(
    tokenizer: Tokenizer, request: GenerationRequest, echo: bool
) -> list[PromptText]:
    def read(prompt: Prompt) -> PromptText:
        tokens = prompt.token_ids or tokenizer.encode(prompt.text, MAX_VALUES, add_special=True)
        if not echo:
            return PromptText(tokens)
        text = prompt.text or tokenizer.decode(tokens, special=True)
        if request.logprobs is None:
            return PromptText(tokens, text)
        if prompt.text:
            return PromptText(tokens, text, tuple(tokenizer.offsets(text)))
        offsets = TextOffsets(lambda some: tokenizer.decode(some, special=True), [])
        return PromptText(tokens, text, tuple(map(offsets.push, tokens)))

    return list(map(read, request.prompts))
