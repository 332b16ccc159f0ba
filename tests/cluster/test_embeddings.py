"""Embeddings equal sentence-transformers', through the engine and through OpenAI's client."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from kvrelay.config.model import EmbeddingConfig
from kvrelay.errors import StartupError
from kvrelay.models.registry import read_model_info
from tests.support.engines import Pair
from tests.support.models import CORPUS, byte_level_tokenizer
from tests.support.server import Server, cached_tokens

TEXTS = [CORPUS, "The lazy dog.", "a", "Ünïcode, 世界"]


def save(base, folder, mode, *, normalizes=True, **settings):
    """Saves a decoder with no head, as Qwen3-Embedding and e5-mistral are."""
    base.model.model.save_pretrained(bare := folder / "bare")
    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    tokenizer.save_pretrained(bare)
    stack = [modules.Transformer(str(bare)), modules.Pooling(base.model.config.hidden_size, mode)]
    model = SentenceTransformer(modules=stack + [modules.Normalize()] * normalizes, **settings)
    model.save(str(folder / "model"), create_model_card=False)
    return model, str(folder / "model")


@pytest.mark.parametrize("mode", ["lasttoken", "mean", "weightedmean"])
def test_each_pooling_chunked_batched_and_again(tiny, tmp_path, mode):
    oracle, folder = save(tiny("mistral"), tmp_path, mode, normalizes=False)
    assert read_model_info(Path(folder)).embedding == EmbeddingConfig(mode, normalizes=False)
    pair = Pair(folder, True, page_size=4, max_step_tokens=13)
    prompts = [oracle.tokenizer.encode(each) for each in TEXTS * 2]
    ids = [pair.submit(each, 0, pooling=mode, hand_off=True) for each in prompts]
    pair.settle()
    vectors = [np.frombuffer(pair.report(id).embedding, "<f4") for id in ids]
    np.testing.assert_allclose(vectors, oracle.encode(TEXTS * 2), atol=1e-4)
    assert bool(pair.report(ids[4]).cached_tokens) == (mode == "lasttoken")
    pair.assert_at_rest()


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    oracle, folder = save(tiny("qwen3"), tmp_path_factory.mktemp("embed"), "lasttoken", **prompts)
    with Server(folder, "--served-model-name", "m", "--prefill", 0) as server:
        yield oracle, server


def test_texts_token_ids_formats_and_dimensions(served):
    oracle, server = served

    def embed(given, **fields):
        reply = server.openai.embeddings.create(model="m", input=given, **fields)
        assert [each.index for each in reply.data] == list(range(len(reply.data)))
        return [each.embedding for each in reply.data]

    expected = oracle.encode(TEXTS)
    ids = [oracle.tokenizer.encode(f"Find: {each}") for each in TEXTS]
    for actual in embed(TEXTS), embed(TEXTS, encoding_format="float"), embed(ids):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(embed(TEXTS[0]) + embed(ids[1]), expected[:2], atol=1e-5)
    short = oracle.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
    np.testing.assert_allclose(embed(TEXTS, dimensions=10), short, atol=1e-5)


def test_a_shared_instruction_is_computed_once(served):
    reply = served[1].ok("/v1/embeddings", {"input": [[7] * 64 + [each] for each in range(9)]})
    assert (reply["usage"]["prompt_tokens"], cached_tokens(reply)) == (9 * 65, 8 * 64)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("embeddings", {"input": []}, "input: must hold"),
        ("embeddings", {"input": ["a", 1]}, "input: mixes"),
        ("embeddings", {"input": [2] * 2049}, "input: 2049 tokens do not fit"),
        ("embeddings", {"input": [[400]]}, "input: token id 400"),
        ("embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("embeddings", {"input": "a", "dimensions": 97}, "at most this model's 96"),
        ("embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("completions", {"prompt": "a"}, "answers only /v1/embeddings"),
    ],
)
def test_bad_input_is_named(served, path, body, cause):
    status, reply = served[1].call(f"/v1/{path}", body)
    assert status == 400 and cause in reply["error"]["message"]


def test_files_of_older_releases_and_those_that_cannot_be_served(llama, tmp_path):
    folder = Path(save(llama, tmp_path, "mean")[1])
    assert read_model_info(tmp_path / "bare").embedding == EmbeddingConfig("lasttoken", True)
    pooling, listed = folder / "1_Pooling/config.json", folder / "modules.json"
    older = {"pooling_mode_cls_token": False, "pooling_mode_weightedmean_tokens": True}
    pooling.write_text(json.dumps(older), "utf-8-sig")
    assert read_model_info(folder).embedding.pooling == "weightedmean"

    pooling.write_text(json.dumps(older | {"pooling_mode_cls_token": True}))
    with pytest.raises(StartupError, match="pooling mode 'cls_token and weightedmean'"):
        read_model_info(folder)
    listed.write_text(listed.read_text().replace(".Normalize", ".Dense"))
    with pytest.raises(StartupError, match="module 'Dense'"):
        read_model_info(folder)
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(folder)
    with pytest.raises(StartupError, match="'bert' is an encoder"):
        read_model_info(folder)


def test_a_vector_that_is_not_finite_is_an_error(llama, tmp_path):
    name = "model.embed_tokens.weight"
    pair = Pair(llama.edited(tmp_path, lambda tensors: tensors[name][5].fill_(torch.nan)))
    assert "NaN" in pair.updates[pair.generate([4, 5], 0, pooling="lasttoken")][0].error


@pytest.mark.slow
def test_langchain_builds_and_queries_an_index_as_the_manual_says(served, pytestconfig, capsys):
    pytest.importorskip("langchain_openai", reason="see the end of docs/clients.md")
    page = (pytestconfig.rootpath / "docs/embeddings.md").read_text()
    code = page.partition("```python")[2].partition("```")[0]
    exec(code.replace("http://127.0.0.1:8000", served[1].url), {"MODEL": "m"})
    assert capsys.readouterr().out == "A river\n"
