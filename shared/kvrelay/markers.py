"""Text with which most models set off their reasoning and their tool calls."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

# They are text to grammars and parsers, even where a tokenizer files them as control tokens.
MARKERS = THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE
