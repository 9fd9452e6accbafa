"""Requests in plain English for the benchmarks of the pool."""

from itertools import islice

from moeray.settings import DEFAULT_MODEL
from router_service.bench.workloads import prose_tokens


def requests(count, prompt_tokens, max_tokens):
    prose = prose_tokens(DEFAULT_MODEL)
    options = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 1}
    return [{"token_ids": list(islice(prose, prompt_tokens)), **options} for _ in range(count)]
