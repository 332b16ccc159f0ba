"""The limits on a request, which docs/api.md lists."""

from kvrelay_gateway.errors import bad_field

MAX_BODY_BYTES = 8 * 2**20  # images aside
# Parsing holds the GIL, for seconds if it builds millions of containers. Brackets bound those.
MAX_BRACKETS = 2**18
MAX_FIELDS = 256
MAX_SEQUENCES = 2048  # prompts times n
MAX_TOTAL_PROMPT_TOKENS = 2**22  # over all those sequences
MAX_PROMPT_LOGPROBS = 2**20  # entries, alternatives included
MAX_TEMPLATE_KWARGS_DEPTH = 32
MAX_SCHEMA_DEPTH = 120  # llguidance reads JSON up to 128 deep
MAX_SCHEMA_REFS = 1024
MAX_GRAMMAR_CHARS = 2**19
MAX_PROCESSOR_ARGS_BYTES = 2**16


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
