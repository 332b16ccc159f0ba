"""The input's lines, kept and sorted on disk so that memory does not grow with the file."""

import sqlite3
from collections.abc import Iterable, Iterator

from kvrelay_cli.commands.batch.lines import Line, bad_line

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -16384;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, row_id UNIQUE, custom_id UNIQUE, problem, url, key, body
);
CREATE TABLE done (number INTEGER PRIMARY KEY);
"""


class Index:
    def __init__(self, lines: Iterable[Line]) -> None:
        # With no name, SQLite uses a file that it has unlinked, so a crash leaves nothing behind.
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self.count = 0
        for line in lines:
            self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", self._unique(line))
            self.count += 1

    def close(self) -> None:
        self._db.close()

    def mark_done(self, row_id: str) -> bool:
        """Returns False if the row answers no line, or one that is done already."""
        query = "INSERT OR IGNORE INTO done SELECT number FROM lines WHERE row_id = ?"
        return self._db.execute(query, [row_id]).rowcount == 1

    def has_row_id_beginning(self, start: str) -> bool:
        query = "SELECT 1 FROM lines WHERE row_id BETWEEN ? AND ?"
        return bool(self._db.execute(query, [start, f"{start}~"]).fetchone())

    def undone(self, *, bad: bool) -> Iterator[Line]:
        """Yields the bad lines in the file's order, or the requests in the order of their keys."""
        numbers = self._db.execute(
            "SELECT number FROM lines WHERE (problem IS NOT NULL) = ? AND number NOT IN done "
            "ORDER BY key, number",
            [bad],
        )
        for number in numbers:  # bodies are read afterwards, which keeps them out of the sort
            yield Line(*self._db.execute("SELECT * FROM lines WHERE number = ?", number).fetchone())

    def _unique(self, line: Line) -> Line:
        """A duplicate's row has no custom_id, so that a look-up by id finds the first's result."""
        query = "SELECT number FROM lines WHERE custom_id = ?"
        if first := self._db.execute(query, [line.custom_id]).fetchone():
            problem = f"line {first[0]} already has the custom_id {line.custom_id!r:.200}"
            return bad_line(line.number, None, problem)
        return line
