"""What a decode worker loads besides its model."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from kvrelay.config.worker import WorkerSpec
from kvrelay.engine.runner import ModelRunner
from kvrelay.errors import StartupError
from kvrelay.processors import LogitsProcessor
from kvrelay.tokenizer import TokenizerInfo, load_tokenizer
from kvrelay.worker.memory import draft_pool_tokens
from kvrelay.worker.startup import start_runner
from kvrelay_decode.grammar import Grammars
from kvrelay_decode.processors import load_processors
from kvrelay_decode.speculation.draft_model import ModelDrafter
from kvrelay_decode.speculation.mtp import MtpDrafter
from kvrelay_decode.speculation.ngram import NgramDrafter
from kvrelay_decode.speculation.speculator import MAX_BATCH, Drafter, Speculator

logger = logging.getLogger(__name__)

DEFAULT_SPECULATIVE_TOKENS = 8


@dataclass(frozen=True)
class DecodeDependencies:
    tokenizer: Tokenizer | None = None
    grammars: Grammars | None = None
    processors: Mapping[str, type[LogitsProcessor]] = field(default_factory=dict)
    speculator: Speculator | None = None
    jumps_forward: bool = True


def load_dependencies(spec: WorkerSpec, runner: ModelRunner) -> DecodeDependencies:
    options = spec.decode
    processors = load_processors(options.logits_processor)
    info = _tokenizer_info(spec)
    tokenizer, grammars = Tokenizer.from_str(info.tokenizer_json), Grammars(info)
    speculator = None
    if options.speculative:
        most = options.speculative_tokens or DEFAULT_SPECULATIVE_TOKENS
        speculator = Speculator(_load_drafter(spec, runner, tokenizer), most, runner.device.type)
    return DecodeDependencies(
        tokenizer, grammars, processors, speculator, options.enable_jump_forward
    )


def _tokenizer_info(spec: WorkerSpec) -> TokenizerInfo:
    if (fd := spec.tokenizer_fd) is None:
        return TokenizerInfo.of(load_tokenizer(Path(spec.folder)), spec.model)
    # The workers share the file's offset, so none may rely on it.
    return msgspec.json.decode(os.pread(fd, os.fstat(fd).st_size, 0), type=TokenizerInfo)


def _load_drafter(spec: WorkerSpec, target: ModelRunner, tokenizer: Tokenizer) -> Drafter:
    if target.hidden_states:
        return MtpDrafter(target, target.hidden_states)
    if spec.draft is None:
        return NgramDrafter()
    ours, theirs = tokenizer.get_vocab(), load_tokenizer(Path(spec.draft.folder)).get_vocab()
    # Sizes of one family can differ by a few added tokens, which costs only acceptance.
    if sum(theirs.get(piece) == id for piece, id in ours.items()) < 0.99 * len(ours):
        raise StartupError(f"--speculative {spec.decode.speculative} has another tokenizer")
    logger.info("loading the draft model")
    options = replace(
        spec.options,
        dtype=target.fingerprint.dtype,
        max_running_requests=MAX_BATCH[target.device.type],
        host_cache_gb=0,
        tensor_parallel_size=1,
        quantization=None,
        packed_scales=False,
    )
    draft = replace(spec, folder=spec.draft.folder, model=spec.draft.model, options=options)
    draft = replace(
        draft, cluster=replace(spec.cluster, lora_modules=(), lora_dir=None), keeper=None
    )
    pool_tokens = draft_pool_tokens(target.capacity.pages * target.page_size)
    return ModelDrafter(start_runner(draft, pool_tokens), target)
