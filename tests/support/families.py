"""Small chat templates that write calls and thoughts as each family's published one does."""

# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)

import re
from typing import NamedTuple

from tests.support.models import byte_level_tokenizer

_CONTROL = re.compile(r"<\|[^<>\s]+>|<[a-z_]+\|>|<｜[^｜]+｜>|\[/?[A-Z_]+\]")
_JSON = "{{ f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON
_VALUE = "{{ v if v is string else v | tojson }}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ "," * (not loop.last) }}{% endfor %}}'
    "{% elif v is iterable %}["
    '{% for x in v %}{{ value(x) }}{{ "," * (not loop.last) }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


class Family(NamedTuple):
    call: str
    between: str = ""
    before: str = ""
    after: str = ""
    thought: str = _THINK
    text: str = "{{ m.content }}"
    macros: str = ""

    @property
    def template(self):
        calls = (
            f"{self.before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{self.call}"
            f"{{% if not loop.last %}}{self.between}{{% endif %}}{{% endfor %}}{self.after}"
        )
        template = (
            self.macros + "{% if tools %}{{ tools | tojson }}{% endif %}"
            "{% for m in messages %}<|im_start|>{{ m.role }}\n"
            "{% if m.role != 'assistant' %}{{ m.tool_call_id }}{{ m.content }}{% else %}"
            f"{self.thought}{self.text}{{% if m.tool_calls %}}{calls}{{% endif %}}{{% endif %}}"
            "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )
        return template.replace("%}\n", "%}{{ '\\n' }}")  # Jinja would drop that line break


FAMILIES = {
    "hermes": Family("<tool_call>\n" + _OBJECT + "}\n</tool_call>", "\n"),
    "llama3": Family('{"name": "{{ f.name }}", "parameters": ' + _JSON + "}", thought="", text=""),
    "qwen-xml": Family(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "glm-4": Family(
        "<tool_call>{{ f.name }}\n"
        + _each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
        + "</tool_call>",
        "\n",
    ),
    "glm-5": Family(
        "<tool_call>{{ f.name }}"
        + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
        + "</tool_call>"
    ),
    "minimax": Family(
        '<invoke name="{{ f.name }}">\n'
        + _each_argument('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON,
        thought="",
        text="{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
    ),
    "mistral-ids": Family("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    "mistral-json": Family(_OBJECT + ', "id": "{{ c.id }}"}', ", ", "[TOOL_CALLS][", "]"),
    "granite": Family(_OBJECT + "}", ", ", "<|tool_call|>[", "]"),
    "deepseek-v3.1": Family(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        + _JSON
        + "\n```<｜tool▁call▁end｜>",
        "\n",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "kimi": Family(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "gemma4": Family(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought="{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n"
        "<channel|>{% endif %}",
        macros=_GEMMA_VALUE,
    ),
    "harmony": Family(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON,
        thought="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant{% endif %}",
        text="{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
    ),
}


def save_tokenizer(folder, template):
    """Whatever in the template looks like a control token becomes one."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    tokenizer.bos_token, tokenizer.chat_template = "<|im_start|>", template
    tokenizer.save_pretrained(folder)
    return tokenizer
