"""How near each role is to needing another worker. At 1, it does."""

from typing import Literal

from msgspec import Struct

from kvrelay_gateway.scheduling.backlog import queued_prompt_tokens
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.workers import pool_use

# The marks at which the autoscalers in deploy/ add a worker.
BACKLOG_STEPS = 8
DECODE_BACKLOG_STEPS = 2  # fewer, since prompts on a decode worker also slow its streams
POOL_USE = 0.7
# A pool can be nearly empty while the slots are all taken, by short requests.
SLOT_USE = 0.9
QUEUE_SAMPLE = 256

Advice = Literal["no_decode", "both", "prefill", "decode", "none"]


class Signals(Struct, frozen=True):
    queued_prompt_tokens: int = 0
    queued_prompt_limit: int = 0
    decode_prompt_tokens: int = 0
    decode_prompt_limit: int = 0
    decode_pool_use: float = 0.0
    decode_slot_use: float = 0.0

    @property
    def prefill_pressure(self) -> float:
        limit = self.queued_prompt_limit
        return self.queued_prompt_tokens / limit if limit else 0.0

    @property
    def decode_pressure(self) -> float:
        prompts = self.decode_prompt_tokens / (self.decode_prompt_limit or 1)
        return max(prompts, self.decode_pool_use / POOL_USE, self.decode_slot_use / SLOT_USE)


def read_signals(dispatcher: Dispatcher, now: float) -> Signals:
    decodes = dispatcher.ready("decode")
    computing = dispatcher.ready("prefill") or decodes
    streams = sum(len(each.jobs) + each.status.others.sequences for each in decodes)
    backlog = queued_prompt_tokens(dispatcher, now, QUEUE_SAMPLE)
    return Signals(
        queued_prompt_tokens=backlog.prefill,
        queued_prompt_limit=BACKLOG_STEPS * sum(each.capacity.step_tokens for each in computing),
        decode_prompt_tokens=backlog.decode,
        decode_prompt_limit=DECODE_BACKLOG_STEPS * sum(x.capacity.step_tokens for x in decodes),
        decode_pool_use=pool_use(decodes),
        decode_slot_use=streams / (sum(each.capacity.sequences for each in decodes) or 1),
    )


def advise(prefill_pressure: float, decode_pressure: float, *, has_decode: bool) -> Advice:
    if not has_decode:
        return "no_decode"
    if prefill_pressure >= 1:
        return "both" if decode_pressure >= 1 else "prefill"
    return "decode" if decode_pressure >= 1 else "none"
