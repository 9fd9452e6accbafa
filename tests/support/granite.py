"""Texts for the default model, which a language model wrote, and transformers' reading of them."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moeray.checkpoint.files import ModelFiles
from moeray.settings import DEFAULT_MODEL
from tests.support.tiny import oracle_logits

TEXTS = Path(__file__).parents[1] / "granite/texts"


def read_texts(tokens):
    encode = AutoTokenizer.from_pretrained(ModelFiles.find(DEFAULT_MODEL).folder).encode
    texts = [encode(path.read_text("utf-8"))[:tokens] for path in sorted(TEXTS.iterdir())]
    assert list(map(len, texts)) == [tokens] * 4
    return texts


def transformers_logprobs(texts, dtype):
    model = AutoModelForCausalLM.from_pretrained(
        ModelFiles.find(DEFAULT_MODEL).fetch(), dtype=dtype
    )
    return torch.cat([oracle_logits(model, text) for text in texts]).log_softmax(-1)
