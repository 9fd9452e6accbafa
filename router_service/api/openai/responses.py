"""The responses of both of OpenAI's routes."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from moeray.results import Generation, TokenLogprob
from moeray.text.detokenizer import TextOffsets
from moeray.text.echo import PromptText
from moeray.text.grammars import Grammars
from moeray.text.request import GenerationRequest
from moeray.text.tokenizer import Tokenizer
from router_service.api.openai.body import Json


class ResponseWriter(ABC):
    """The writer of one request's response, whole or chunk by chunk. It also counts the usage."""

    def __init__(self, id: str, model: str, request: GenerationRequest, kind: str) -> None:
        self._request = request
        self._header = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._started: set[int] = set()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0

    def chunk(self, deltas: list[Generation], with_usage: bool) -> Json:
        chunk: Json = self._header | {"choices": list(map(self._choice, deltas))}
        if with_usage:
            chunk["usage"] = self._usage()
        return chunk

    def whole(self, answers: Iterable[Generation]) -> bytes:
        """Encodes one choice at a time, so that only one is unpacked, or holds the GIL, at once."""
        choices = b",".join(_encode(self._choice(answer)) for answer in answers)
        rest = _encode(self._header | {"usage": self._usage()})
        return b'%s,"choices":[%s]}' % (rest.removesuffix(b"}"), choices)

    def _choice(self, delta: Generation) -> Json:
        is_first = delta.index not in self._started
        self._started.add(delta.index)
        if is_first and delta.index % self._request.n == 0:  # a prompt counts once
            self._prompt_tokens += delta.prompt_tokens
            self._cached_tokens += delta.cached_tokens
        self._completion_tokens += len(delta.token_ids)
        content = self._content(delta, is_first)
        choice = {"index": delta.index, **content, "finish_reason": delta.finish_reason}
        if delta.routed_experts is not None:
            choice["routed_experts"] = delta.routed_experts.tolist()
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    @abstractmethod
    def _content(self, delta: Generation, is_first: bool) -> Json:
        """Returns the fields of a choice that depend on the route."""


class ChatWriter(ResponseWriter):
    """The writer for /v1/chat/completions."""

    def __init__(
        self, id: str, model: str, request: GenerationRequest, grammars: Grammars, streamed: bool
    ) -> None:
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        super().__init__(f"chatcmpl-{id}", model, request, kind)
        self._grammars = grammars
        self._streamed = streamed

    def _content(self, delta: Generation, is_first: bool) -> Json:
        key = "delta" if self._streamed else "message"
        content: Json = {key: self._message(delta, is_first), "logprobs": None}
        if self._request.logprobs is not None:
            entries = [
                self._logprob(entry) | {"top_logprobs": list(map(self._logprob, entry.top))}
                for entry in delta.logprobs
            ]
            content["logprobs"] = {"content": entries}
        return content

    def _message(self, delta: Generation, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        if delta.tool_calls and not delta.text:
            message["content"] = None
        else:
            message["content"] = delta.text
        if delta.reasoning:  # clients differ in which name they read
            message["reasoning_content"] = delta.reasoning
            message["reasoning"] = delta.reasoning
        for index, call in enumerate(delta.tool_calls):
            function = {"name": call.name, "arguments": call.arguments}
            entry: Json = {"id": call.id, "type": "function", "function": function}
            if self._streamed:
                entry = {"index": index, **entry}
            message.setdefault("tool_calls", []).append(entry)
        return message

    def _logprob(self, entry: TokenLogprob) -> Json:
        data = list(self._grammars.token_bytes(entry.token_id))
        return {"token": entry.text, "logprob": entry.logprob, "bytes": data}


class CompletionWriter(ResponseWriter):
    """The writer for /v1/completions."""

    def __init__(
        self,
        id: str,
        model: str,
        request: GenerationRequest,
        tokenizer: Tokenizer,
        prompts: list[PromptText],
    ) -> None:
        """`prompts` is empty if the request wants neither an echo nor logprobs."""
        super().__init__(f"cmpl-{id}", model, request, "text_completion")
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._offsets: dict[int, TextOffsets] = {}

    def _content(self, delta: Generation, is_first: bool) -> Json:
        if not self._prompts:
            return {"text": delta.text, "logprobs": None}
        prompt = self._prompts[delta.index // self._request.n]
        text = prompt.echo + delta.text if is_first else delta.text
        if self._request.logprobs is None:
            return {"text": text, "logprobs": None}
        return {"text": text, "logprobs": self._logprobs(delta, prompt, is_first)}

    def _logprobs(self, delta: Generation, prompt: PromptText, is_first: bool) -> Json:
        if is_first:
            decode = self._tokenizer.decode
            self._offsets[delta.index] = TextOffsets(decode, prompt.tokens, len(prompt.echo))
        entries = delta.prompt_logprobs + delta.logprobs
        offsets = list(prompt.offsets) if is_first else []
        offsets.extend(map(self._offsets[delta.index].push, delta.token_ids))
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_top_by_text(entry) for entry in entries],
            "text_offset": offsets,
        }


def _top_by_text(entry: TokenLogprob) -> Json | None:
    """Returns the likeliest tokens and the actual one. Of two with one text, the likelier stays."""
    if entry.logprob is None:
        return None
    top: Json = {}
    for token in *entry.top, entry:
        top.setdefault(token.text, token.logprob)
    return top


def _encode(content: Json) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
