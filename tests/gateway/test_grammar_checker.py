import socket

import pytest

from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.input.structured.checker import GrammarChecker
from kvrelay_gateway.input.structured.sources import StructuredOutputs, grammar_source
from tests.support.models import END_OF_TURN, VOCAB_SIZE, byte_level_tokenizer


async def test_a_passing_error_is_not_kept_and_a_schemas_error_is_plain(monkeypatch):
    tokenizer = byte_level_tokenizer().backend_tokenizer.to_str()
    checker = GrammarChecker(TokenizerInfo(tokenizer, VOCAB_SIZE, [END_OF_TURN]))
    source = grammar_source("regex", StructuredOutputs(regex="ab+"))

    def fail():
        raise OSError(24, "Too many open files")

    with monkeypatch.context() as patch, pytest.raises(ApiError, match="open files") as error:
        patch.setattr(socket, "socketpair", fail)
        await checker.check(source)
    assert error.value.status == 503
    assert "ab+" in (await checker.check(source))[0]

    with pytest.raises(ApiError, match="objekt") as error:
        await checker.check(grammar_source("schema", StructuredOutputs(json={"type": "objekt"})))
    assert not any(each in str(error.value) for each in ("%json", "start:", "guidance", "1("))
