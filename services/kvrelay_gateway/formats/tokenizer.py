"""A model's tokenizer and chat template. Safe to call from several threads."""

import inspect
import re
import secrets
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, Tokenizer

from kvrelay.config.model import ModelInfo
from kvrelay.errors import StartupError
from kvrelay.tokenizer import TokenizerInfo, load_processor, load_tokenizer
from kvrelay_gateway.errors import ApiError, bad_field, too_long
from kvrelay_gateway.formats.vocabulary import Vocabulary

# Stands for an image in a message's text, until the template is given parts. No user knows it.
IMAGE_MARK = secrets.token_hex(16)
# Tokenizing takes about 300 bytes of memory for each token. Text that could make this many times
# more tokens than are allowed is first counted in pieces, and refused as soon as it is too long.
MAX_OVERSHOOT = 4
PIECE_CHARS = 2**15
TOKENS_ADDED_BY_A_CUT = 64  # at most, to a word that lies across two pieces


class ModelTokenizer:
    def __init__(
        self, folder: Path, takes_images: bool = False, template_file: str | None = None
    ) -> None:
        self._hf = load_tokenizer(folder)
        self.processor = load_processor(folder) if takes_images else None
        if self.processor and self.processor.chat_template:
            self._hf.chat_template = self.processor.chat_template
        if template_file:
            self._hf.chat_template = _read_template(template_file)
        self.template = str(self._hf.chat_template or "")
        self._backend: Tokenizer = self._hf.backend_tokenizer
        self.has_chat_template = bool(self._hf.chat_template)
        self.vocabulary = Vocabulary(self._backend)
        self.eos_token: int | None = self._hf.eos_token_id
        self._control = _ControlTokens(self._backend)
        # These would steer transformers itself, up to running a template of the client's.
        self._reserved = {*inspect.signature(self._hf.apply_chat_template).parameters}
        self._reserved |= {"messages", "conversations", "self"}
        self._check_template(template_file or folder)

    def info(self, config: ModelInfo) -> TokenizerInfo:
        return TokenizerInfo.of(self._hf, config)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """Encodes a raw prompt, in which control tokens are meant as such.

        Text that is far longer than `limit` tokens is refused, at a cost that follows the limit.
        """
        return _encode(self._backend, text, add_special_tokens, limit)

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def control_tokens_in(self, *texts: str) -> frozenset[int]:
        return self.vocabulary.special.intersection(
            id for text in texts for id in self.encode(text, add_special_tokens=False)
        )

    def as_control(self, text: str) -> str:
        """Returns text of ours to put in a message, whose control tokens stay such."""
        return self._control.protect(text)

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        *,
        tools: list[dict[str, Any]] | None = None,
        reply_start: str = "",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """Only the template can write control tokens: in a message, their spelling is text."""
        if not self.has_chat_template:
            remedy = "serve an instruct model, or send a prompt to /v1/completions"
            raise bad_field("messages", f"this model has no chat template; {remedy}")
        if reserved := sorted(self._reserved & variables.keys()):
            raise bad_field("chat_template_kwargs", f"{reserved[0]!r} cannot be set here")
        if self.processor:  # whose template may read nothing but parts
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        try:
            rendered = self._hf.apply_chat_template(
                self._control.hide(messages),
                tools=self._control.hide(tools or None),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **self._control.hide(variables),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise bad_field(
                "messages", f"the model's chat template refused them: {error}"
            ) from error
        return self._control.encode(rendered + self._control.hide(reply_start), limit)

    def _check_template(self, place: Path | str) -> None:
        """A template may refuse some conversations, but one that does not parse refuses all."""
        try:
            self.encode_chat([{"role": "user", "content": "Hello"}], {})
        except ApiError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"the chat template in {place} does not parse, and may be cut short: "
                    f"line {cause.lineno}: {cause.message}"
                ) from cause


def _read_template(file: str) -> str:
    try:
        return Path(file).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template must be a file in UTF-8: {error}") from error


def _as_parts(content: str) -> list[dict[str, str]]:
    """The last is always text, since `continue_final_message` cuts off whatever follows that."""
    *before_images, last = content.split(IMAGE_MARK)
    parts = []
    for text in before_images:
        parts += [{"type": "text", "text": text}] if text else []
        parts.append({"type": "image"})
    return [*parts, {"type": "text", "text": last}]


def _encode(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, limit: int | None
) -> list[int]:
    if limit and len(text.encode()) > MAX_OVERSHOOT * limit:
        count = 0
        for start in range(0, len(text), PIECE_CHARS):
            piece = text[start : start + PIECE_CHARS]
            count += len(_encode(tokenizer, piece, False, None)) - TOKENS_ADDED_BY_A_CUT
            if count > limit:
                raise too_long("prompt", f"more than {count}", limit)
    # Unlike `encode`, the batch form releases the GIL.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class _ControlTokens:
    """Tells the control tokens that a template wrote from those that a user spelled.

    The user's are hidden while the template runs. The template's are then renamed to secret
    aliases, the user's are put back, and a tokenizer that knows only the aliases reads the whole.
    Encoding it in one piece keeps every other token exactly as the model's tokenizer makes it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        special = {id: token for id, token in added.items() if token.special}
        secret = secrets.token_hex(8)
        self._plain = tokenizer
        self._hidden = {token.content: f"{secret}h{id}h" for id, token in special.items()}
        self._spelling = {hidden: content for content, hidden in self._hidden.items()}
        self._alias = {token.content: f"{secret}a{id}a" for id, token in special.items()}
        longest_first = sorted(self._alias, key=len, reverse=True)
        self._any_control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._any_hidden = re.compile(rf"{secret}h\d+h")
        self._secret = secret

        self._aliased = Tokenizer.from_str(tokenizer.to_str())
        self._aliased.encode_special_tokens = True
        self._aliased.add_tokens(
            [
                AddedToken(
                    self._alias[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in special.values()
            ]
        )
        self._real_id = {
            self._aliased.token_to_id(self._alias[token.content]): id
            for id, token in special.items()
        }

    def hide(self, value: Any) -> Any:
        """Hides control tokens in every string of a JSON value."""
        if isinstance(value, str):
            return self._any_control.sub(lambda match: self._hidden[match[0]], value)
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return value

    def protect(self, text: str) -> str:
        return self._any_control.sub(lambda match: self._alias[match[0]], text)

    def encode(self, rendered: str, limit: int | None) -> list[int]:
        if self._secret not in rendered:
            return _encode(self._plain, rendered, False, limit)
        text = self._any_hidden.sub(lambda match: self._spelling[match[0]], self.protect(rendered))
        return [self._real_id.get(id, id) for id in _encode(self._aliased, text, False, limit)]
