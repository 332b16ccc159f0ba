"""A grammar's bit masks, applied to logits. It writes only the banned ones, and reads none."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _apply_masks(
    logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(
        masks + index * tl.cdiv(VOCAB, 32) + tokens // 32, mask=tokens < VOCAB, other=-1
    )
    is_banned = (words >> (tokens % 32)) & 1 == 0
    row = logits + tl.load(rows + index).to(tl.int64) * VOCAB
    tl.store(row + tokens, float("-inf"), mask=is_banned)


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab_size, block = logits.shape[1], 4096
    _apply_masks[len(rows), triton.cdiv(vocab_size, block)](logits, rows, masks, vocab_size, block)
