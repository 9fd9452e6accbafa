"""How far servers are from transformers in float32, on the texts of the accuracy test.

    python -m benchmarks.peer_accuracy 'NAME=COMMAND' ...

The commands are as for `benchmarks.peers`. Each name starts with moeray, llama.cpp or vLLM.
Servers report only their likeliest tokens, so all others count as one. That understates the KL.
"""

import sys

import httpx
import numpy as np
import torch

from benchmarks.peers import started
from moeray import Client
from tests.support.granite import read_texts, transformers_logprobs

TOP = 20


def moeray(http, text):
    """Each of these gives, for every token but the last, {a likely successor: its logprob}."""
    with Client() as client:
        answer = client.generate(text, max_tokens=0, prompt_logprobs=TOP)
    return [{top.token_id: top.logprob for top in each.top} for each in answer.prompt_logprobs[1:]]


def vllm(http, text):
    body = {"prompt": text, "max_tokens": 1, "prompt_logprobs": TOP}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    return [
        {int(token): top["logprob"] for token, top in each.items() if top["rank"] <= TOP}
        for each in choice["prompt_logprobs"][1:]
    ]


def llama(http, text):
    for end in range(1, len(text)):
        body = {"prompt": text[:end], "n_predict": 1, "n_probs": TOP, "cache_prompt": True}
        # A grammar keeps it from drawing half a character, for which it would report nothing.
        body |= {"id_slot": 0, "grammar": 'root ::= "a"'}
        (entry,) = http.post("/completion", json=body).json()["completion_probabilities"]
        yield {top["id"]: top["logprob"] for top in entry["top_logprobs"]}


def divergence(truth, reported):
    p, q = np.exp(truth[list(reported)]), np.exp(list(reported.values()))
    p, q = (np.append(each, 1 - each.sum()).clip(1e-7) for each in (p, q))
    return (p * np.log(p / q)).sum()


def main(servers):
    texts = read_texts(512)
    truth = transformers_logprobs([text[:-1] for text in texts], torch.float32)
    truth = truth.double().numpy()
    for name, command in (server.split("=", 1) for server in servers):
        (read,) = (each for each in (moeray, llama, vllm) if name.lower().startswith(each.__name__))
        with started(command) as (url, _), httpx.Client(base_url=url, timeout=None) as http:
            reports = [report for text in texts for report in read(http, text)]
        mean = np.mean([divergence(*pair) for pair in zip(truth, reports, strict=True)])
        same = np.mean(truth.argmax(1) == [max(report, key=report.get) for report in reports])
        print(f"{name}: mean KL {mean:.5f}, same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
