"""The limits on one request and on all together, which docs/api.md lists."""

from kvrelay_gateway.errors import bad_field

MAX_BODY_BYTES = 8 * 2**20  # images aside
# Parsing holds the GIL, for seconds if it builds millions of containers. Brackets bound those.
MAX_BRACKETS = 2**18
MAX_FIELDS = 256
MAX_SEQUENCES = 2048  # prompts times n
MAX_TOTAL_PROMPT_TOKENS = 2**22  # over all those sequences
MAX_TOTAL_PROMPT_CHARS = 2**25  # of a text and each of its continuations
MAX_PROMPT_LOGPROBS = 2**20  # entries, alternatives included
MAX_TEMPLATE_KWARGS_DEPTH = 32
MAX_SCHEMA_DEPTH = 120  # llguidance reads JSON up to 128 deep
MAX_SCHEMA_REFS = 1024
MAX_GRAMMAR_CHARS = 2**19
MAX_PROCESSOR_ARGS_BYTES = 2**16
# `/tokenize` and `/detokenize` take twice the context, or this many tokens if that is more.
MIN_TOKENIZE_LIMIT = 2**18

HEADER_SECONDS = 10
BODY_SECONDS = 60
STALLED_READER_SECONDS = 60

# These are for all requests together. `budget.py` says how tenants share each.
UNQUEUED_CONNECTIONS = 2**14  # beyond two for each place in the queue
MAX_LARGE_BODIES = 32  # of the largest size, while they are read and parsed
MAX_ORDINARY_BODY_BYTES = 2**28  # likewise, for bodies that do not say that they are large
MAX_PROMPT_BYTES = 2**30
MAX_IMAGE_BYTES = 2**31
MAX_REPLY_BYTES = 2**30  # of replies that are not streamed, while they grow
MAX_BACKLOG_BYTES = 2**27  # of streams whose clients have fallen behind
MAX_UNREAD_BYTES = 2**29  # of responses that are complete
SMALL_BYTES = 2**16  # so little is never refused, since the limit on connections bounds it


def check_depth(field: str, value: object, limit: int) -> None:
    level = [value]
    for _ in range(limit + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [
            item
            for each in containers
            for item in (each.values() if isinstance(each, dict) else each)
        ]
    raise bad_field(field, f"may nest at most {limit} deep")
