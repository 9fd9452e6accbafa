import json
import threading
from concurrent.futures import CancelledError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moeray import InvalidRequest
from moeray.text import tokenizer as module
from moeray.text.prompts import tokenize_prompt
from moeray.text.request import GenerationRequest
from moeray.text.tokenizer import Tokenizer
from tests.support.tiny import byte_tokenizer


def test_the_tokenizers_end_token_counts_where_the_config_names_none(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    assert Tokenizer(tmp_path).eos_token_ids == {0}


TURNS = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{{ note }}{% for m in messages %}"
    "<|start|>{{ m.role }}{{ m.name }}<User>{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }}{{ c.function | tojson }}{% endfor %}<eos>{% endfor %}"
    "{# <think> </think> #}"
)
CONTROLS = ["<|start|>", "<User>", "<eos>", "<|unused|>", "<think>", "</think>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    source = byte_tokenizer()
    source.chat_template = TURNS
    source.add_tokens(["<|start|>"], special_tokens=True)
    source.add_tokens(["<User>", "<|unused|>", "<think>", "</think>", "<b>", "=" * 64])
    source.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


def read(tokenizer, **fields):
    request = GenerationRequest(**fields)
    return tokenize_prompt(tokenizer, request, request, 10**6, threading.Event()).token_ids


def controls_in(tokenizer, tokens):
    return [text for token in tokens if (text := tokenizer.token_text(token)) in CONTROLS]


@given(st.lists(st.sampled_from([*CONTROLS, "<b>", "<", "|", "a", "é"]), min_size=1).map("".join))
def test_whatever_a_chat_holds_stays_text(tokenizer, text):
    call = {"id": text, "name": text, "arguments": json.dumps({text: [text]})}
    fields = {
        "messages": [
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
            {"role": text},
        ],
        "tools": [{"name": "f", "description": text, "parameters": {"title": text}}],
        "tool_choice": "none",
        "template_variables": {"note": text},
    }
    tokens = read(tokenizer, **fields)
    assert controls_in(tokenizer, tokens) == ["<|start|>", "<User>", "<eos>"] * 4
    assert f"<User>{text}<eos>" in tokenizer.decode(tokens, special=True)


def test_text_is_tokenised_as_usual_around_what_is_escaped(tokenizer):
    tokens = read(tokenizer, messages=[{"role": "user", "content": "<b>é<eos>"}])
    pieces = ["<|start|>user<User><b>é<", "eos><eos>"]
    assert tokens == [token for piece in pieces for token in tokenizer.encode_marker(piece)]


def test_an_answer_keeps_its_reasoning_markers_and_a_raw_prompt_keeps_all(tokenizer):
    text = "<think>a</think><|start|>"
    turn = read(tokenizer, messages=[{"role": "assistant", "content": text}])
    assert controls_in(tokenizer, turn) == ["<|start|>", "<User>", "<think>", "</think>", "<eos>"]
    assert controls_in(tokenizer, read(tokenizer, text=text)) == [
        "<think>",
        "</think>",
        "<|start|>",
    ]


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is given to the backend."""
    sizes, encode = [], module._encode

    def note(backend, text, add_special):
        sizes.append(len(text))
        return encode(backend, text, add_special)

    monkeypatch.setattr(module, "_encode", note)
    return sizes


def test_one_long_word_is_refused_from_small_parts(tokenizer, tokenised):
    assert len(tokenizer.encode("a" * 8_000_000, 131_072, add_special=True)) > 131_072
    assert sum(tokenised) <= 1 << 14


def test_so_is_one_whose_tokens_are_so_long_that_it_would_fit(tokenizer, tokenised):
    with pytest.raises(InvalidRequest, match="over 12 for each token"):
        tokenizer.encode("=" * (1 << 22), 131_072, add_special=True)
    assert sum(tokenised) <= 1 << 14


def test_a_text_that_just_fits_is_tokenised_whole(tokenizer):
    assert (
        tokenizer.encode("<b>" * 40_000, 40_000, False) == tokenizer.encode_marker("<b>") * 40_000
    )


def test_tokenising_stops_when_the_client_has_left(tokenizer, tokenised):
    cancelled = threading.Event()
    cancelled.is_set = lambda: len(tokenised) == 2
    with pytest.raises(CancelledError):
        tokenizer.encode(str(list(range(100_000))), 500_000, True, cancelled)
    assert len(tokenised) == 2


def test_offsets_index_the_text(tokenizer):
    assert tokenizer.offsets("a😀<b> é<eos>c") == [0, 1, 1, 1, 1, 2, 5, 6, 6, 7, 12]
