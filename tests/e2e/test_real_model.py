from kvrelay.weights.hub import fetch_model
from tests.support.models import CORPUS, SMOL, Oracle
from tests.support.server import Server


def test_the_openai_client_streams_transformers_reply_to_a_page_long_prompt():
    messages = [{"role": "user", "content": f"{CORPUS}\n" * 8 + "What does the fox jump over?"}]
    with Server(SMOL) as server:
        chunks = list(
            server.openai.chat.completions.create(
                model=SMOL,
                messages=messages,
                temperature=0,
                max_tokens=40,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        prefill = server.workers("prefill")[0]

    oracle = Oracle(str(fetch_model(SMOL, with_weights=True)))
    tokenizer, usage, stats = oracle.tokenizer, chunks[-1].usage, chunks[-1].stats
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = oracle.greedy(prompt, usage.completion_tokens)
    text = "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert tokenizer.eos_token_id not in expected[:-1]
    assert expected[-1] == tokenizer.eos_token_id or len(expected) == 40
    assert usage.prompt_tokens == len(prompt) > 500
    assert stats["prefill_worker"] == prefill["id"]
    assert stats["transferred_tokens"] == (len(prompt) - 1) // 16 * 16
