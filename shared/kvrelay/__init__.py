"""The frontend language, and below it what the services share. Importing it loads no torch."""

import kvrelay_compat  # noqa: F401  (adds the names of earlier releases)
from kvrelay.lang.backends.base import (
    Backend,
    Usage,
    flush_cache,
    get_server_info,
    set_default_backend,
)
from kvrelay.lang.backends.endpoint import RuntimeEndpoint
from kvrelay.lang.backends.openai import OpenAI
from kvrelay.lang.backends.runtime import Runtime
from kvrelay.lang.choices import (
    greedy_token_selection,
    token_length_normalized,
    unconditional_likelihood_normalized,
)
from kvrelay.lang.errors import BackendError, UnsupportedError
from kvrelay.lang.expressions import (
    assistant,
    assistant_begin,
    assistant_end,
    gen,
    gen_int,
    gen_string,
    image,
    select,
    system,
    system_begin,
    system_end,
    user,
    user_begin,
    user_end,
)
from kvrelay.lang.program import Program, function
from kvrelay.lang.state import Forks, State

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BackendError",
    "Forks",
    "OpenAI",
    "Program",
    "Runtime",
    "RuntimeEndpoint",
    "State",
    "UnsupportedError",
    "Usage",
    "assistant",
    "assistant_begin",
    "assistant_end",
    "flush_cache",
    "function",
    "gen",
    "gen_int",
    "gen_string",
    "get_server_info",
    "greedy_token_selection",
    "image",
    "select",
    "set_default_backend",
    "system",
    "system_begin",
    "system_end",
    "token_length_normalized",
    "unconditional_likelihood_normalized",
    "user",
    "user_begin",
    "user_end",
]
