import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from kvrelay.errors import StartupError
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.detokenizer import Detokenizer, StopStrings
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from tests.support.models import CHATML, VOCAB_SIZE, byte_level_tokenizer


def sentencepiece_tokenizer():
    """As Llama 2 and Mistral have: ▁ for spaces, a token for each byte, and a BOS."""
    special = ["<|im_start|>", "<|im_end|>", "<s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML)


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizers(request, tmp_path_factory):
    theirs, folder = request.param(), tmp_path_factory.mktemp("tokenizer")
    theirs.save_pretrained(folder)
    return ModelTokenizer(folder), theirs


def detokenize(ours, tokens, starts_text=True):
    stream = Detokenizer(ours.vocabulary, starts_text=starts_text, skip_special=True)
    return "".join(map(stream.push, tokens)) + stream.flush()


@given(text=st.text("ab é€😀\n\ufffd"))
def test_streamed_text_equals_the_tokenizers(tokenizers, text):
    ours, theirs = tokenizers
    tokens = ours.encode(text)
    assert tokens == theirs.encode(text)
    assert detokenize(ours, tokens) == theirs.decode(tokens, skip_special_tokens=True)


@given(tokens=st.lists(st.integers(0, VOCAB_SIZE + 5)))
def test_any_tokens_at_all_stream_as_the_tokenizer_decodes_them(llama, tiny_tokenizer, tokens):
    expected = llama.tokenizer.decode(tokens, skip_special_tokens=True)
    assert detokenize(tiny_tokenizer, tokens) == expected


@pytest.fixture(scope="module")
def tiny_tokenizer(llama):
    return ModelTokenizer(llama.folder)


def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt(tokenizers):
    ours, _ = tokenizers
    continuation = ours.encode("b ab")[len(ours.encode("b")) :]
    assert detokenize(ours, continuation, starts_text=False) == " ab"


@given(
    pieces=st.lists(st.text("abc", max_size=3)),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_stop_strings_send_all_that_is_safe_and_nothing_more(pieces, stops):
    matcher, seen, sent = StopStrings(stops, keep_stop=False), "", ""
    for piece in pieces:
        seen += piece
        sent += matcher.push(piece)
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            assert (matcher.is_stopped, sent) == (True, seen[: min(found)])
            return
        risky = [at for at in range(len(seen)) for stop in stops if stop.startswith(seen[at:])]
        assert (matcher.is_stopped, sent) == (False, seen[: min(risky, default=len(seen))])
    assert sent + matcher.flush() == seen


@given(text=st.text("ab <|>\né"))
def test_an_ordinary_chat_is_tokenized_as_transformers_does(tokenizers, text):
    ours, theirs = tokenizers
    messages = [{"role": "user", "content": text}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(messages, {}) == expected


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<s>", "<|im_", "end|>", " ab"])))
def test_control_tokens_in_messages_and_variables_stay_text(tokenizers, pieces):
    ours, theirs = tokenizers
    text = "".join(pieces)
    messages = [{"role": "user", "content": text}]
    tokens = ours.encode_chat(messages, {"opening": text})
    assert [token for token in tokens if token in ours.vocabulary.special] == [0, 1, 0]
    assert ours.decode(tokens) == theirs.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, opening=text
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('roles must alternate') }}", "alternate")],
)
def test_a_missing_or_refusing_template_is_a_bad_request(tmp_path, template, cause):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ApiError, match=cause) as caught:
        ModelTokenizer(tmp_path).encode_chat([{"role": "user", "content": "Hi"}], {})
    assert caught.value.status == 400


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="tokenizer"):
        ModelTokenizer(tmp_path)


def test_tokenizer_json_is_used_as_written_whatever_class_the_config_names(tmp_path):
    theirs, text = byte_level_tokenizer(), "The quick  brown fox, 12"
    theirs.save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    ours = ModelTokenizer(tmp_path)
    assert (
        ours.encode(text) == Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    )
    assert ours.decode(ours.encode(text)) == text


def test_a_folder_with_only_a_vocabulary_and_merges_is_read_as_transformers_reads_it(tmp_path):
    byte_level_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    transformers.Qwen2Config().save_pretrained(tmp_path)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("The quick fox")
    assert ModelTokenizer(tmp_path).encode("The quick fox") == expected


@pytest.mark.parametrize("unit", ["a1.b2,", "😀", " "])
def test_text_far_past_a_limit_is_refused_after_work_that_follows_the_limit(tokenizers, unit):
    ours, _ = tokenizers
    with pytest.raises(ApiError, match="maximum context length is 50000") as error:
        ours.encode(unit * 2_000_000, limit=50_000)
    assert int(str(error.value).split()[3]) < 200_000  # the tokens that it had made by then


def test_text_that_fits_is_never_refused_by_counting_it_in_pieces(tokenizers, monkeypatch):
    ours, theirs = tokenizers
    monkeypatch.setattr("kvrelay_gateway.formats.tokenizer.MAX_OVERSHOOT", 0)
    expected = theirs.encode(text := "assistant ab " * 20_000)
    assert ours.encode(text, limit=len(expected)) == expected


def test_the_class_that_a_config_names_does_not_override_tokenizer_json(tmp_path):
    (written := byte_level_tokenizer()).save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    named = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    (tmp_path / "tekken.json").write_text("{}")
    assert ModelTokenizer(tmp_path).encode("a lazy  dog") == written.encode("a lazy  dog")
