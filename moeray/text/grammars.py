"""Decides which grammar a request's answers are held to, and has it compiled."""

import logging
import threading
from collections.abc import Sequence

from llguidance import LLTokenizer

from moeray.errors import InvalidRequest
from moeray.grammar.compiler import GrammarCompiler
from moeray.grammar.lark import Grammar, ToolCallGrammar
from moeray.grammar.matcher import Matcher
from moeray.text.chat.tool_calls import ToolCallFormat
from moeray.text.request import GenerationRequest
from moeray.text.tokenizer import Tokenizer

_NO_ARGUMENTS = {"additionalProperties": False}


class Grammars:
    """The tokenizer as llguidance sees it, and the workers that run grammars with it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._tokens: LLTokenizer | None = None
        self._compiler: GrammarCompiler | None = None
        if tokenizer.hf_tokenizer is not None and tokenizer.eos_token_ids:
            size, ends = (
                max(vocab_size, len(tokenizer.hf_tokenizer)),
                sorted(tokenizer.eos_token_ids),
            )
            description = tokenizer.hf_tokenizer.backend_tokenizer.to_str()
            try:
                self._tokens = LLTokenizer(description, size, ends, slices=[])
                self._compiler = GrammarCompiler(description, size, ends)
            except ValueError as error:
                logging.getLogger(__name__).warning("No structured output: %s", error)

    def token_bytes(self, token: int) -> bytes:
        """Unlike its text, these can be part of a character."""
        if self._tokens is None or self._tokens.is_special_token(token):
            return self._tokenizer.token_text(token).encode()
        return self._tokens.decode_bytes([token])

    def opening_tokens(self, format: ToolCallFormat | None) -> dict[str, int]:
        """Those openings of a call that are a single token. A grammar has the others."""
        tokens = {text: self._tokenizer.encode_marker(text) for text in _openings(format)}
        return {text: own[0] for text, own in tokens.items() if len(own) == 1}

    def compile(
        self, request: GenerationRequest, format: ToolCallFormat | None, cancelled: threading.Event
    ) -> Matcher | None:
        """`format` is that of the calls which the model may make. This can take a second."""
        if not (request.has_format or request.requires_tool_call):
            return None
        if self._compiler is None:
            raise InvalidRequest("Structured output does not work with this model's tokenizer.")
        return self._compiler.compile(self._grammar(request, format), cancelled)

    def _grammar(self, request: GenerationRequest, format: ToolCallFormat | None) -> Grammar:
        many, tools = request.parallel_tool_calls and not request.tool_name, request.callable_tools
        if request.requires_tool_call:
            schemas = {
                t.name: _NO_ARGUMENTS if t.parameters is None else t.parameters for t in tools
            }
            return Grammar(calls=ToolCallGrammar(schemas, many))
        calls, single = None, self.opening_tokens(format)
        if format and (openings := [text for text in format.openings if text not in single]):
            # As without a format, the arguments of a call that is not required are the model's.
            named = tools if format.is_list else []
            calls = ToolCallGrammar({tool.name: {} for tool in named}, many, openings)
        return Grammar(request.json_schema, request.regex, request.choices, calls)


def _openings(format: ToolCallFormat | None) -> Sequence[str]:
    return format.openings if format else ()
