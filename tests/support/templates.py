"""Short chat templates, written for these tests, that mark things as real families do."""

from tests.support.tiny import byte_tokenizer

_TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}[assistant]"
)
_NO_CALLS = _TURNS.replace("CALL", "")
_XML = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>PAD{{ v }}PAD</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_THINK = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_HERMES = _TURNS.replace("CALL", "<tool_call>\n{{ c.function | tojson }}\n</tool_call>")

DIALECTS = {  # the template, its plain added tokens and its special ones
    "granite": (_NO_CALLS, [], ["<|tool_call|>"]),
    "granite 3.0": (_NO_CALLS + "{# assistant_tool_call #}", [], ["<|tool_call|>"]),
    "qwen": (_HERMES + _SWITCH, _THINK, []),
    "always thinking": (_HERMES + "<think>\n{# </think> #}", _THINK, []),
    "qwen coder": (_TURNS.replace("CALL", _XML.replace("PAD", "\n")), _THINK, []),
    "mimo": (_TURNS.replace("CALL", _XML.replace("PAD", "")) + _SWITCH, _THINK, []),
    "gpt-oss": (
        _NO_CALLS + "{# <|channel|> #}",
        [],
        ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"],
    ),
}


def save_dialect(name, folder):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, plain, special = DIALECTS[name]
    tokenizer.add_tokens(plain)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder
