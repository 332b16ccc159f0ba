"""Variants of a tiny model: with templates in the manner of real families, or with a script."""

import copy

import transformers

HERMES = """\
{% if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}</tools><|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if thinking == "begun" %}<think>
{% elif thinking == "off" %}<think>

</think>

{% endif %}"""

# As Qwen3's does, it shows past reasoning, and can be told not to think. The opening tag is
# in two pieces, or a constraint would let the random model think before it follows a script.
REASONING = """\
{% if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}</tools><|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}{{ "<" ~ "think>" }}{{ m.reasoning_content }}</think>{% endif %}\
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}{{ "<" ~ "think>" }}

</think>

{% endif %}{% endif %}"""

LLAMA = """\
{% for tool in tools or [] %}{{ tool | tojson(indent=2) }}{% endfor %}\
{% for m in messages %}<|im_start|>{{ "ipython" if m.role == "tool" else m.role }}
{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception("one call") }}{% endif %}\
{"name": "{{ m.tool_calls[0].function.name }}", \
"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}\
{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant
"""


def with_template(model, folder, template, added=()):
    """A copy of a tiny model's folder. Like Qwen's, its logits have columns to spare."""
    wider = copy.deepcopy(model.model)
    wider.resize_token_embeddings(wider.config.vocab_size + 11, mean_resizing=False)
    wider.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def cycling_model(model, folder, text):
    """Whatever the context, it follows each character of `text` with the next, round and round."""
    cycler = copy.deepcopy(model.model).requires_grad_(False)
    for name, parameter in cycler.named_parameters():
        parameter.fill_("norm" in name)
    tokens = [model.tokenizer.encode(char)[0] for char in text]
    for place, (token, following) in enumerate(zip(tokens, [*tokens[1:], tokens[0]], strict=True)):
        cycler.model.embed_tokens.weight[token, place] = cycler.lm_head.weight[following, place] = 1
    cycler.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder
