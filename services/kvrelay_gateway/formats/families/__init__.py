"""Each family's own tool calls and reasoning, in a file each."""

from kvrelay_gateway.formats.families import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    qwen_xml,
)
from kvrelay_gateway.formats.reasoning import THINK

# A template has the first whose sign it shows.
CALL_FORMATS = {
    each.name: each
    for each in (
        qwen_xml.CALLS,
        glm.CALLS_ON_LINES,
        glm.CALLS,
        minimax.CALLS,
        mistral.CALLS_WITH_IDS,
        mistral.CALLS,
        mistral.JSON_CALLS,
        deepseek.FENCED_CALLS,
        deepseek.CALLS,
        kimi.CALLS,
        gemma.CALLS,
        harmony.CALLS,
        hermes.CALLS,
        granite.CALLS,
        llama.CALLS,
    )
}
REASONING_FORMATS = {
    each.name: each
    for each in (harmony.REASONING, gemma.REASONING, mistral.REASONING, granite.REASONING, THINK)
}
