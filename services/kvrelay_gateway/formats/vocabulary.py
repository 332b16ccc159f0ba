"""The bytes that each token stands for, since a token can hold part of a character."""

import re
from functools import cache
from itertools import islice

from tokenizers import Tokenizer

from kvrelay.markers import MARKERS

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE spells printable bytes as themselves, and the others as U+0100 onward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(id for id, token in added.items() if token.special)
        self.markers = frozenset(id for id, token in added.items() if token.content in MARKERS)
        # Any token of whole characters, for another token to be decoded after.
        plain = (id for id in range(tokenizer.get_vocab_size()) if tokenizer.decode([id]).isalnum())
        self._anchor = list(islice(plain, 1))
        self.bytes_of = cache(self._bytes_of)
        self.text_of = cache(self._text_of)

    def label(self, token: int) -> str:
        """Names a token for logprobs: as at OpenAI, by its bytes if they are not whole text."""
        if (text := self.text_of(token)) is None:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))
        return text or f"token_id:{token}"

    def _text_of(self, token: int) -> str | None:
        """Returns its text after another token, or None if it holds part of a character."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return None

    def _bytes_of(self, token: int, starts_text: bool = False) -> bytes:
        """SentencePiece decoders drop the space that starts a text, so the place matters."""
        before = [] if starts_text else self._anchor
        text: str = self._tokenizer.decode([*before, token], skip_special_tokens=False)
        text = text.removeprefix(self._tokenizer.decode(before, skip_special_tokens=False))
        if "\ufffd" in text and (piece := self._tokenizer.id_to_token(token)):
            if byte_token := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte_token[1])
            if all(char in _BYTE_OF for char in piece):
                return bytes(_BYTE_OF[char] for char in piece)
        return text.encode()
