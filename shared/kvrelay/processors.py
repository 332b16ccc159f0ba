"""The interface for logits processors of one's own. Importing it loads no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from torch import Tensor


class Context(NamedTuple):
    """A context is what precedes the token that is about to be sampled."""

    prompt: Sequence[int]
    output: Sequence[int]
    tokenizer: Tokenizer


class LogitsProcessor(Struct, frozen=True, forbid_unknown_fields=True):
    """Subclass it. Its typed fields are the arguments that a request gives, checked by msgspec.

    It keeps no state, since it is also asked about drafts that are then rejected, and a stream may
    move to another worker at any token. It runs in the step loop, so every stream waits for it.
    """

    def apply(self, logits: Tensor, context: Context) -> None:
        """Edits one token's float32 logits, of shape `[vocabulary]`, in place."""
        raise NotImplementedError
