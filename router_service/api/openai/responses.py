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
    """Writes the response to one request, whole or chunk by chunk."""

    def __init__(self, id: str, model: str, request: GenerationRequest, kind: str) -> None:
        self._request = request
        self._header = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def chunk(self, deltas: list[Generation], with_usage: bool) -> Json:
        chunk = self._header | {"choices": list(map(self._choice, deltas))}
        return chunk | {"usage": self._usage()} if with_usage else chunk

    def whole(self, answers: Iterable[Generation]) -> bytes:
        """Choice by choice, so that only one is unpacked, or holds the GIL, at a time."""
        choices = b",".join(_encode(self._choice(answer)) for answer in answers)
        rest = _encode(self._header | {"usage": self._usage()})
        return b'%s,"choices":[%s]}' % (rest.removesuffix(b"}"), choices)

    def _choice(self, delta: Generation) -> Json:
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        if first and delta.index % self._request.n == 0:  # a prompt counts once
            self._prompt_tokens += delta.prompt_tokens
            self._cached_tokens += delta.cached_tokens
        self._completion_tokens += len(delta.token_ids)
        content = self._content(delta, first)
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
    def _content(self, delta: Generation, first: bool) -> Json: ...


class ChatWriter(ResponseWriter):
    """The response of /v1/chat/completions."""

    def __init__(
        self, id: str, model: str, request: GenerationRequest, grammars: Grammars, streamed: bool
    ) -> None:
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        super().__init__(f"chatcmpl-{id}", model, request, kind)
        self._grammars = grammars
        self._streamed = streamed

    def _content(self, delta: Generation, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = delta.text or (None if delta.tool_calls else "")
        if delta.reasoning:  # clients differ in which name they read
            message |= dict.fromkeys(["reasoning_content", "reasoning"], delta.reasoning)
        for index, call in enumerate(delta.tool_calls):
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                {"index": index, **entry} if self._streamed else entry
            )
        scores = [
            self._logprob(e) | {"top_logprobs": list(map(self._logprob, e.top))}
            for e in delta.logprobs
        ]
        return {
            "delta" if self._streamed else "message": message,
            "logprobs": None if self._request.logprobs is None else {"content": scores},
        }

    def _logprob(self, entry: TokenLogprob) -> Json:
        data = list(self._grammars.token_bytes(entry.token_id))
        return {"token": entry.text, "logprob": entry.logprob, "bytes": data}


class CompletionWriter(ResponseWriter):
    """The response of /v1/completions."""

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

    def _content(self, delta: Generation, first: bool) -> Json:
        if not self._prompts:
            return {"text": delta.text, "logprobs": None}
        prompt = self._prompts[delta.index // self._request.n]
        logprobs = None if self._request.logprobs is None else self._logprobs(delta, prompt, first)
        return {"text": prompt.echo + delta.text if first else delta.text, "logprobs": logprobs}

    def _logprobs(self, delta: Generation, prompt: PromptText, first: bool) -> Json:
        if first:
            decode = self._tokenizer.decode
            self._offsets[delta.index] = TextOffsets(decode, prompt.tokens, len(prompt.echo))
        entries = delta.prompt_logprobs + delta.logprobs
        offsets = map(self._offsets[delta.index].push, delta.token_ids)
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_top_by_text(entry) for entry in entries],
            "text_offset": [*(prompt.offsets if first else ()), *offsets],
        }


def _top_by_text(entry: TokenLogprob) -> Json | None:
    """The likeliest tokens and the actual one. Where two have the same text, the likelier stays."""
    if entry.logprob is None:
        return None
    top: Json = {}
    for token in *entry.top, entry:
        top.setdefault(token.text, token.logprob)
    return top


def _encode(content: Json) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
