"""Every system message reaches the model, whatever its template makes of them."""

import pytest

from kvrelay_gateway.formats.conversation import ChatFormat
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from tests.support.models import CHATML

ALTERNATING = (
    "{% set rest = messages[1:] if messages[0].role == 'system' and SYSTEM else messages %}"
    "{% for m in rest %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)
LAST_SYSTEM_ONLY = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list)[-1:] | map(attribute='content') "
    "| join }}"
    "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        (CHATML, "system system user assistant system user"),
        (ALTERNATING.replace("SYSTEM", "true"), "system user assistant user"),
        (ALTERNATING.replace("SYSTEM", "false"), "user assistant user"),
        (LAST_SYSTEM_ONLY, "system user assistant user user"),
    ],
)
def test_they_move_only_where_the_template_needs_it(llama, tmp_path, template, roles):
    (file := tmp_path / "template.jinja").write_text(template, encoding="utf-8-sig")
    tokenizer = ModelTokenizer(llama.folder, template_file=str(file))
    given = "system", "system", "user", "assistant", "system", "user"
    messages = [{"role": role, "content": f"Words {at}"} for at, role in enumerate(given)]
    tools = [{"type": "function", "function": {"name": "weather"}}]
    adapted, _ = ChatFormat(tokenizer).adapt(messages, tools)
    assert " ".join(each["role"] for each in adapted) == roles
    text = tokenizer.decode(tokenizer.encode_chat(adapted, {}))
    assert all(each in text for each in ("weather", *(f"Words {at}" for at in range(6))))
    assert "\ufeff" not in text
