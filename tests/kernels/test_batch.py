from hypothesis import given
from hypothesis import strategies as st

from kvrelay_kernels.batch import LONG_TILE_ROWS, SHORT_TILE_ROWS, BatchLayout
from tests.support.kernels import random_step


@given(
    lengths=st.lists(st.tuples(st.integers(0, 50), st.integers(1, 70)), min_size=1, max_size=12),
    group=st.integers(1, 20),
    padding=st.integers(0, 9),
)
def test_any_step_fits_its_bucket_and_each_row_is_in_one_tile(lengths, group, padding):
    total = sum(new for _, new in lengths)
    layout = BatchLayout.for_any_step(total + padding, len(lengths), group)
    batch, spans, _ = random_step(lengths, 4, group, "cpu", layout)

    rows = [
        query_start * group + row
        for tiles, size in (
            (batch.short_tiles, SHORT_TILE_ROWS),
            (batch.long_tiles, LONG_TILE_ROWS),
        )
        for query_start, query_len, _, _, first_row in tiles.tolist()
        for row in range(first_row, min(first_row + size, query_len * group))
    ]
    assert sorted(rows) == list(range(total * group))
    slots = [
        span.pages[at // 4] * 4 + at % 4
        for span in spans
        for at in range(span.start, span.start + len(span.tokens))
    ]
    assert batch.slots.tolist() == slots + [-1] * padding
