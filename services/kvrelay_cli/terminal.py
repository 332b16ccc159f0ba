"""Keeps a server's words from steering the terminal that shows them."""

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")}
_REORDERING = {*range(0x202A, 0x202F), *range(0x2066, 0x206A)}  # bidirectional overrides
_SPELLED = {code: ascii(chr(code)).strip("'") for code in _CONTROLS | _REORDERING} | {ord("\r"): ""}


def printable(text: str) -> str:
    """Each character is judged alone, so it does no good to split a sequence between chunks."""
    return text.translate(_SPELLED)


def one_line(text: str, limit: int = 300) -> str:
    return printable(" ".join(text.split())[:limit])
