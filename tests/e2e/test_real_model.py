import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

from kvrelay.weights.hub import fetch_model
from tests.support.models import CORPUS, SMOL, Oracle
from tests.support.server import Server

DISTIL_GPT2 = "distilbert/distilgpt2"


def test_a_model_that_runs_through_transformers_streams_its_reply(tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("Read this, and answer.\n{{ messages[0].content }}\nAnswer:")
    check_reply_to_a_page_long_prompt(DISTIL_GPT2, template)


def test_a_native_model_streams_transformers_reply():
    """Mirrors of the hub may lack this model. A broken download still fails the test above."""
    try:
        snapshot_download(SMOL, allow_patterns="config.json")
    except (LocalEntryNotFoundError, RepositoryNotFoundError):
        pytest.skip(f"the hub does not serve {SMOL} here")
    check_reply_to_a_page_long_prompt(SMOL)


def check_reply_to_a_page_long_prompt(model, template=None):
    messages = [{"role": "user", "content": f"{CORPUS}\n" * 8 + "What does the fox jump over?"}]
    with Server(model, *(["--chat-template", template] if template else [])) as server:
        chunks = list(
            server.openai.chat.completions.create(
                model=model,
                messages=messages,
                temperature=0,
                max_tokens=40,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        prefill = server.workers("prefill")[0]

    oracle = Oracle(str(fetch_model(model, with_weights=True)))
    tokenizer, usage, stats = oracle.tokenizer, chunks[-1].usage, chunks[-1].stats
    if template:
        tokenizer.chat_template = template.read_text()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = oracle.greedy(prompt, usage.completion_tokens)
    text = "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert tokenizer.eos_token_id not in expected[:-1]
    assert expected[-1] == tokenizer.eos_token_id or len(expected) == 40
    assert usage.prompt_tokens == len(prompt) > 500
    assert stats["prefill_worker"] == prefill["id"]
    assert stats["transferred_tokens"] == (len(prompt) - 1) // 16 * 16
