"""Decides which grammar a request's answers are held to, and has it compiled."""

import logging
import threading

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
    """A model's structured output: llguidance's view of its tokenizer, and the grammar compiler.

    Building that view holds the GIL for a tenth of a second or more, so a server does it at its
    start. With `lazy` it waits for the first use, which suits a caller with no streams to stall.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, lazy: bool = False) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # Both stay None if llguidance cannot use this tokenizer.
        self._ll_tokenizer: LLTokenizer | None = None
        self._compiler: GrammarCompiler | None = None
        self._is_loaded = False
        self._load_lock = threading.Lock()
        if not lazy:
            self._ensure_loaded()

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes. Unlike its text, they can be part of a character."""
        self._ensure_loaded()
        if self._ll_tokenizer is None or self._ll_tokenizer.is_special_token(token):
            return self._tokenizer.token_text(token).encode()
        return self._ll_tokenizer.decode_bytes([token])

    def opening_tokens(self, format: ToolCallFormat | None) -> dict[str, int]:
        """Returns the openings of a tool call that are one token. The grammar spells the others."""
        if format is None:
            return {}
        encoded = {text: self._tokenizer.encode_marker(text) for text in format.openings}
        return {text: tokens[0] for text, tokens in encoded.items() if len(tokens) == 1}

    def compile(
        self, request: GenerationRequest, format: ToolCallFormat | None, cancelled: threading.Event
    ) -> Matcher | None:
        """Compiles the request's grammar, if it has one. This can take a second.

        `format` is that of the tool calls which the model may make.
        """
        if not (request.has_format or request.requires_tool_call):
            return None
        self._ensure_loaded()
        if self._compiler is None:
            raise InvalidRequest("Structured output does not work with this model's tokenizer.")
        return self._compiler.compile(self._grammar(request, format), cancelled)

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()

    def _ensure_loaded(self) -> None:
        if self._is_loaded:
            return
        with self._load_lock:
            if not self._is_loaded:
                self._load()
                self._is_loaded = True

    def _load(self) -> None:
        hf_tokenizer = self._tokenizer.hf_tokenizer
        eos_token_ids = sorted(self._tokenizer.eos_token_ids)
        if hf_tokenizer is None or not eos_token_ids:
            return
        vocab_size = max(self._vocab_size, len(hf_tokenizer))
        tokenizer_json = hf_tokenizer.backend_tokenizer.to_str()
        try:
            self._ll_tokenizer = LLTokenizer(tokenizer_json, vocab_size, eos_token_ids, slices=[])
            self._compiler = GrammarCompiler(tokenizer_json, vocab_size, eos_token_ids)
        except ValueError as error:
            logging.getLogger(__name__).warning("No structured output: %s", error)

    def _grammar(self, request: GenerationRequest, format: ToolCallFormat | None) -> Grammar:
        parallel = request.parallel_tool_calls and not request.tool_name
        tools = request.callable_tools
        if request.requires_tool_call:
            schemas = {
                tool.name: _NO_ARGUMENTS if tool.parameters is None else tool.parameters
                for tool in tools
            }
            return Grammar(calls=ToolCallGrammar(schemas, parallel))

        calls = None
        if format:
            single_tokens = self.opening_tokens(format)
            openings = [text for text in format.openings if text not in single_tokens]
            if openings:
                # As without a format, the arguments of an optional call are left to the model.
                schemas = {tool.name: {} for tool in tools} if format.is_list else {}
                calls = ToolCallGrammar(schemas, parallel, openings)
        return Grammar(request.json_schema, request.regex, request.choices, calls)
