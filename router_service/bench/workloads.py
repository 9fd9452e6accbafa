"""The workloads, and the figure that each gives."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pydoc_data.topics import topics
from typing import Literal

from moeray import MoerayError
from router_service.bench.targets import Target


@dataclass(frozen=True)
class Workload:
    """Some concurrent requests of one shape."""

    streams: int
    prompt_tokens: int
    output_tokens: int
    figure: Literal["decode", "output", "prompt"]  # which tokens a second it reports

    def __str__(self) -> str:
        return f"{self.streams} x ({self.prompt_tokens} in, {self.output_tokens} out)"


WORKLOADS = {
    "single": Workload(1, 128, 64, "decode"),
    "concurrent": Workload(16, 128, 64, "output"),
    "prefill": Workload(1, 1024, 1, "prompt"),
}
WARM_UP = Workload(4, 64, 8, "output")


def prose_tokens(tokenizer: str) -> Iterator[int]:
    """Returns endless English tokens, from the language reference that comes with Python."""
    from transformers import AutoTokenizer

    from moeray.checkpoint.files import ModelFiles

    try:
        encode = AutoTokenizer.from_pretrained(ModelFiles.find(tokenizer).folder).encode
    except (MoerayError, OSError, ValueError):
        raise MoerayError(f"Cannot load a tokenizer from {tokenizer!r}. Use --tokenizer.") from None
    words = " ".join(dict.fromkeys(topics.values())).split()
    text = " ".join(word for word in words if any(map(str.isalnum, word)))
    return cycle(encode(text, add_special_tokens=False, verbose=False))


async def measure(target: Target, workload: Workload, prose: Iterator[int]) -> float:
    """Run `workload` once, on prompts that have not been sent before. Returns tokens a second."""
    prompts = [list(islice(prose, workload.prompt_tokens)) for _ in range(workload.streams)]
    start = time.perf_counter()
    timings = await asyncio.gather(*(target.complete(p, workload.output_tokens) for p in prompts))
    seconds = time.perf_counter() - start
    if any(timing.tokens != workload.output_tokens for timing in timings):
        raise MoerayError("The server stopped early. It must honour ignore_eos to be measured.")
    match workload.figure:
        case "decode":
            return (timings[0].tokens - 1) / (timings[0].last_token_at - timings[0].first_token_at)
        case "output":
            return workload.streams * workload.output_tokens / seconds
        case "prompt":
            return workload.streams * workload.prompt_tokens / seconds
