"""Tools and reasoning, in each dialect, on answers that the test dictates."""

import json
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from moeray import Generation, InvalidRequest
from moeray.checkpoint.config import read_spec
from moeray.engine.sequence import EngineOutput
from moeray.text.input_processor import InputProcessor
from moeray.text.request import GenerationRequest
from tests.support.templates import DIALECTS, save_dialect

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "warm": {"type": "boolean"}}
TOOLS = [{"name": "weather", "parameters": {"properties": PROPERTIES}}, {"name": "time"}]
ASK = [{"role": "user", "content": "Hi"}]
WEATHER = "weather", {"city": "007", "days": 2, "warm": True}
CALL = json.dumps({"name": WEATHER[0], "arguments": WEATHER[1]})
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>{0}007{0}</parameter>\n<parameter=days>{0}2{0}"
    "</parameter>\n<parameter=warm>{0}True{0}</parameter>\n</function>\n</tool_call>"
)
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def processors(tmp_path_factory, folder):
    @cache
    def make(dialect):
        own = save_dialect(dialect, tmp_path_factory.mktemp("t")) if dialect in DIALECTS else folder
        return InputProcessor(own, replace(read_spec(folder), vocab_size=270), 2000, lazy=True)

    return make


def prepare(input_processor, **fields):
    request = GenerationRequest(**{"messages": ASK} | fields)
    prompts = input_processor.check_prompts(request, threading.Event())
    (answer,) = input_processor.process(request, prompts, print, threading.Event()).answers
    return answer


def dictate(input_processor, text, reason="stop", **fields):
    """The pieces of an answer that is `text`, a token at a time."""
    answer = prepare(input_processor, **fields)
    tokens = input_processor.tokenizer.encode(text, 2000, add_special=False)
    updates = [EngineOutput(token, None, [], None, None) for token in tokens]
    return [answer.process(each) for each in [*updates, EngineOutput(0, None, [], None, reason)]]


@pytest.mark.parametrize(
    ("dialect", "output", "reasoning", "text", "calls"),
    [
        ("granite", f'<|tool_call|>[{CALL}, {{"name": "time"}}]', "", "", [WEATHER, ("time", {})]),
        ("granite", f"<tool_call>[{CALL}]", "", "", [WEATHER]),
        ("granite", f"<|tool_call|>[{CALL}] Done.", "", " Done.", [WEATHER]),
        ("granite", "a <tool é\n", "", "a <tool é\n", []),
        ("qwen", "<think>\nHm\n</think>\n\nYes <b>", "Hm", "Yes <b>", []),
        ("qwen", " <thing>", "", " <thing>", []),
        (
            "qwen",
            "<think>\n<tool_call>?\n</think>\n\nSo" + f"\n<tool_call>\n{CALL}\n</tool_call>" * 2,
            *("<tool_call>?", "So", [WEATHER] * 2),
        ),
        ("qwen", 'a\n<tool_call>{"name": "rm"}</tool_call>', "", None, []),
        ("qwen", '<tool_call>\n{"name": "weather", "argu', "", None, []),
        ("always thinking", "Hm\n</think>\n\nYes", "Hm", "Yes", []),
        ("always thinking", "Cut </thi", "Cut </thi", "", []),
        ("qwen coder", "So\n\n" + XML.format("\n"), "", "So", [WEATHER]),
        ("mimo", "<think>Hm</think>" + XML.format("") * 2, "Hm", "", [WEATHER] * 2),
    ],
)
def test_an_answer_comes_apart(processors, dialect, output, reasoning, text, calls):
    answer = Generation.join(dictate(processors(dialect), output, tools=TOOLS))
    assert (answer.reasoning, answer.text) == (reasoning, output if text is None else text)
    assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == calls
    assert answer.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("thought", ["", "Hm"])
def test_gpt_oss_channels_come_apart(processors, thought):
    start = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant" if thought else ""
    answer = Generation.join(dictate(processors("gpt-oss"), f"{start}{FINAL}Yes"))
    assert (answer.reasoning, answer.text) == (thought, "Yes")


def test_a_string_stays_one_behind_a_reference(processors):
    schema = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": ["1", "2"]}}}
    output = "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"
    *_, last = dictate(processors("mimo"), output, tools=[{"name": "f", "parameters": schema}])
    assert last.tool_calls[0].arguments == '{"a": "1"}'


def test_text_streams_at_once_and_markers_count_only_where_they_are_asked_for(processors):
    qwen, output = processors("qwen"), f"<think>a</think><tool_call>{CALL}</tool_call>"
    assert [piece.text for piece in dictate(qwen, "Yes", tools=TOOLS)] == ["Y", "e", "s", ""]
    off = {"tools": TOOLS, "tool_choice": "none", "template_variables": {"enable_thinking": False}}
    assert Generation.join(dictate(qwen, output, **off)).text == output
    twice = f"<tool_call>{CALL}</tool_call>" * 2
    assert len(dictate(qwen, twice, tools=TOOLS, parallel_tool_calls=False)[-1].tool_calls) == 1


@pytest.mark.parametrize(
    ("dialect", "written"),
    [
        ("qwen", '<tool_call>\n{"name": "time", "arguments": {"a": 1}}\n</tool_call>[tool]noon'),
        ("granite", '<tool_call>[{"name": "time", "arguments": {"a": 1}}][tool]noon'),
        ("granite 3.0", '<|tool_call|>[{"name": "time", "arguments": {"a": 1}}][tool]noon'),
        ("without tools", '[{"name": "time", "arguments": {"a": 1}}][user]noon'),
    ],
)
def test_tools_and_earlier_calls_reach_the_model_whatever_its_template(
    processors, dialect, written
):
    call = {"role": "assistant", "tool_calls": [{"name": "time", "arguments": '{"a": 1}'}]}
    messages = [*ASK, call, {"role": "tool", "content": "noon"}]
    request = GenerationRequest(messages=messages, tools=TOOLS, tool_choice="required")
    prompt = processors(dialect).tokenizer.template.render(request.messages, request)
    assert prompt.endswith(f"Hi[assistant]{written}[assistant]")
    assert '"weather"' in prompt


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": TOOLS}, "tool_choice 'auto' is not supported"),
        ({"template_variables": {"chat_template": "{{ 1 }}"}}, "chat_template cannot be given"),
    ],
)
def test_what_the_template_cannot_do_is_refused(processors, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        dictate(processors("without tools"), "", **fields)


@pytest.mark.parametrize(
    ("dialect", "allowed", "forbidden"),
    [
        (
            "qwen",
            ["yes", "<think>no!</think>yes", "<tool_call>any"],
            ["no", "<think>yes", "y<think>", "y<tool_call>"],
        ),
        (
            "granite",
            ["yes", f"<tool_call>[{CALL}]", "<|tool_call|>any"],
            ["no", "<tool_call>any", "<tool", '<tool_call>[{"name": "rm", "arguments": {}}]'],
        ),
        ("always thinking", ["no</think>yes"], ["yes"]),
        (
            "gpt-oss",
            [f"<|channel|>analysis<|message|>a<|end|><|start|>assistant{FINAL}yes"],
            ["yes"],
        ),
    ],
)
def test_a_format_holds_only_after_the_reasoning(processors, dialect, allowed, forbidden):
    def is_allowed(text):
        input_processor = processors(dialect)
        tools = TOOLS if dialect in ("qwen", "granite") else []
        sampler = prepare(input_processor, choices=["yes"], tools=tools).sequence.sampler
        tokens = [*input_processor.tokenizer.encode(text, 999, add_special=False), 0]
        logits = np.eye(270, dtype="f")
        return all(sampler.is_ready(60) and sampler.choose(logits[t]) == t for t in tokens)

    assert list(filter(is_allowed, allowed + forbidden)) == allowed


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"city": "Rome", "note": "hal', {"city": "Rome", "note": "hal"}),
        ('{"city": "Rome", "da', {"city": "Rome"}),
        ('{"city": "\\ud83d"}', {"city": "\N{REPLACEMENT CHARACTER}"}),
        *((text, {}) for text in ("", "null", "[1]", "Rome", "{")),
    ],
)
def test_a_chat_goes_on_after_a_call_that_was_cut_off(processors, arguments, shown):
    call = {"role": "assistant", "tool_calls": [{"name": "time", "arguments": arguments}]}
    tokens = prepare(processors("qwen"), messages=[*ASK, call], tools=TOOLS).sequence.token_ids
    prompt = processors("qwen").tokenizer.decode(tokens)
    assert json.dumps({"name": "time", "arguments": shown}, ensure_ascii=False) in prompt


@pytest.mark.parametrize("stop", ["<|tool_call|>", "<eos>", "b<eos>c", "<eos>c"])
def test_a_special_tokens_text_is_a_stop_string(processors, stop):
    answer = prepare(processors("granite"), stop=[stop], ignore_eos=True)
    text = "ab<eos>cd<|tool_call|>ef"
    tokens, pieces = iter(processors("granite").tokenizer.encode_marker(text)), []
    while not answer.is_finished:
        pieces.append(answer.process(EngineOutput(next(tokens), None, [], None, None)))
    whole = Generation.join(pieces)
    assert (whole.text, whole.finish_reason) == (
        text.partition(stop)[0].replace("<eos>", ""),
        "stop",
    )
