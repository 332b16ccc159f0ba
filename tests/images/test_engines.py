"""Images through both engines, in this process, against transformers."""

import itertools
import random
import shutil
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from kvrelay.errors import StartupError
from kvrelay.protocol.images import SentPixels, tiles_of, with_pixels
from kvrelay.protocol.messages import (
    Fetch,
    FetchFailed,
    Flush,
    Generate,
    Pages,
    PeerGone,
    Sampling,
    TileRows,
    decode,
    encode,
)
from tests.support.engines import GATEWAY, Pair, make_runner
from tests.support.images import TILE_TOKENS, picture

PAGE = 16
A, B = picture(1), picture(2)
INTRO = "The quick brown fox jumps over the lazy dog. A relay hands the baton from one runner. "
_ids = itertools.count(1000)


def submit(pair, shown, count=8, *, hand_off=False, output=(), score_from=None, **sampling):
    request = Generate(
        next(_ids),
        b"root",
        [*shown.tokens, *output],
        len(shown.tokens),
        Sampling(max_tokens=count, **sampling),
        "prefill" if hand_off else None,
        score_from,
        images=shown.images,
    )
    pair.decode.handle(GATEWAY, decode(memoryview(encode(request))))
    return request.id


def run(pair, shown, count=8, **settings):
    id = submit(pair, shown, count, **settings)
    pair.settle()
    return id


def tiles_run(pair):
    return pair.prefill.runner.images.tiles_run, pair.decode.runner.images.tiles_run


@pytest.mark.parametrize("hand_off", [False, True])
@pytest.mark.parametrize(("page_size", "step"), [(16, 512), (16, 7), (1, 30), (64, 100)])
def test_tokens_equal_transformers_wherever_pages_and_chunks_end(
    idefics, page_size, step, hand_off
):
    pair = Pair(idefics.folder, True, page_size=page_size, max_step_tokens=step)
    shown = idefics.show("Compare <image> with<image>", A, picture(3, (90, 30)))
    assert pair.tokens(run(pair, shown, hand_off=hand_off)) == idefics.greedy(shown, 8)
    if page_size < TILE_TOKENS:
        assert tiles_run(pair) == ((8, 0) if hand_off else (0, 8))
    pair.assert_at_rest()


@pytest.mark.parametrize("hand_off", [False, True])
def test_the_same_text_with_images_a_b_a(idefics, hand_off):
    pair = Pair(idefics.folder)
    almost_a = A.copy()
    almost_a.paste((0, 0, 0), (70, 55, 90, 70))  # its first tiles are A's
    prompts = [idefics.show(INTRO + "<image>What is it?", each) for each in (A, B, A, almost_a)]
    ids = [run(pair, shown, hand_off=hand_off) for shown in prompts]
    assert [pair.tokens(id) for id in ids] == [idefics.greedy(shown, 8) for shown in prompts]
    assert pair.tokens(ids[0]) != pair.tokens(ids[1])
    before = prompts[0].images[0][0].start // PAGE * PAGE
    whole = (len(prompts[0].tokens) - 1) // PAGE * PAGE
    assert before > 0
    assert [pair.report(id).cached_tokens for id in ids] == [0, before, whole, before]


@pytest.mark.parametrize("hand_off", [False, True])
def test_a_second_question_skips_the_tower_wherever_the_image_ends(idefics, hand_off):
    pair = Pair(idefics.folder, max_total_tokens=8192)
    for shift in range(0, PAGE, 3):
        lead = "~" * shift + "<image>"
        run(pair, idefics.show(lead + INTRO, picture(shift)), 1, hand_off=hand_off)
        before = tiles_run(pair)
        second = idefics.show(lead + "?", picture(shift))
        assert pair.tokens(run(pair, second, 3, hand_off=hand_off)) == idefics.greedy(second, 3)
        assert tiles_run(pair) == before


def test_a_flush_forgets_the_towers_rows_too(idefics):
    pair, shown = Pair(idefics.folder), idefics.show("<image>", A)
    run(pair, shown)
    pair.decode.handle(GATEWAY, Flush())
    run(pair, shown)
    assert tiles_run(pair) == (0, 10)


def test_a_hand_off_carries_only_the_pixels_of_missing_pages(idefics):
    pair = Pair(idefics.folder)
    run(pair, idefics.show("<image>" + INTRO, A))
    shown = idefics.show("<image>" + INTRO + "<image>" + INTRO, A, B)
    assert pair.tokens(run(pair, shown, hand_off=True)) == idefics.greedy(shown, 8)
    (fetch,) = pair.messages(Fetch, "decode")
    assert [bool(tile.pixels) for tile in tiles_of(fetch.compute.images)] == [False] * 5 + [
        True
    ] * 5
    assert tiles_run(pair) == (5, 5)


def test_prefill_gives_up_if_it_gets_neither_the_pages_nor_the_pixels(idefics):
    pair = Pair(idefics.folder)
    run(pair, idefics.show("<image>" + INTRO, A))
    pair.holds = lambda sender, message: sender == "decode" and isinstance(message, Pages)
    shown = idefics.show("<image>" + INTRO * 3, A)
    id = run(pair, shown, hand_off=True)
    (back,) = pair.messages(Fetch, "prefill")
    pair.prefill.handle("decode", FetchFailed(back.id, "it failed"))
    pair.settle()
    assert "pixels are missing" in pair.messages(FetchFailed, "prefill")[0].reason
    assert pair.tokens(id) == idefics.greedy(shown, 8)
    pair.assert_at_rest()


def test_a_step_runs_few_tiles_and_streams_go_on_meanwhile(idefics):
    pair = Pair(idefics.folder, max_step_tokens=200)  # two tiles' patches
    stream = pair.submit([5, 6, 7], 40)
    pair.turn()
    for each in (A, B):
        submit(pair, idefics.show("<image>", each), 1)
    for step in range(1, 6):
        layers = pair.decode.runner.model.layers_run
        pair.turn()
        pair.deliver()
        assert tiles_run(pair) == (0, 2 * step)
        assert len(pair.tokens(stream)) == 1 + step
        # The tower's two layers count as progress, and on CPU they run for each tile in turn.
        assert pair.decode.runner.model.layers_run == layers + 2 + 2 * 2


@pytest.mark.parametrize("hand_off", [False, True])
def test_preempted_and_resumed_requests_equal_their_solo_runs(idefics, hand_off):
    pair = Pair(idefics.folder, True, max_total_tokens=24 * PAGE, max_step_tokens=40)
    prompts = [idefics.show("<image>" + "?" * seed, picture(seed)) for seed in range(3)]
    expected = [idefics.greedy(shown, 70) for shown in prompts]
    ids = [submit(pair, shown, 70, hand_off=hand_off) for shown in prompts]
    resumed = submit(pair, prompts[0], 70, hand_off=hand_off, output=expected[0][:20])
    pair.settle()
    assert [pair.tokens(id) for id in ids] == expected
    assert pair.tokens(resumed) == expected[0][20:]
    assert any(pair.updates[id][-1].preemptions for id in ids)
    pair.assert_at_rest()


def test_choices_share_one_copy_of_the_pixels_and_one_run_of_the_tower(idefics):
    pair, sent = Pair(idefics.folder), SentPixels()
    shown = idefics.show("<image>Which?", A)
    copies = [shown._replace(images=sent.shorten(b"root", shown.images)) for _ in range(4)]
    assert [any(tile.pixels for tile in each.images[0]) for each in copies] == [1, 0, 0, 0]
    ids = [submit(pair, each, hand_off=True) for each in copies]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [idefics.greedy(shown, 8)] * 4
    assert tiles_run(pair) == (5, 0)
    assert sent.shorten(b"another tenant", shown.images) == shown.images

    for message in (PeerGone(), Flush()):
        pair.decode.handle(GATEWAY, message)
    assert "pixels are missing" in pair.updates[run(pair, copies[1])][-1].error


def test_prompt_logprobs_cold_and_warm(idefics):
    pair, shown = Pair(idefics.folder, max_step_tokens=20), idefics.show("See <image> here", A)
    for start in (1, 1, 70):
        report = pair.report(run(pair, shown, 0, hand_off=True, score_from=start, top_logprobs=0))
        expected = idefics.prompt_logprobs(shown)[start - 1 :]
        assert [each.value for each in report.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("speculative", ["ngram", "model"])
def test_penalties_grammars_and_drafts(idefics, speculative):
    draft = idefics.folder if speculative == "model" else speculative
    plain, drafting = (Pair(idefics.folder, decode={"speculative": x}) for x in (None, draft))
    drafting.toolkit.speculator.drafter.cost = 0
    shown = idefics.show("<image>" + INTRO, A)
    penalized = idefics.greedy(shown, 30, repetition_penalty=1.3)
    assert drafting.tokens(run(drafting, shown, 30, repetition_penalty=1.3)) == penalized
    grammar = "start: /(the quick fox|the lazy dog){6}/"
    ids = [run(pair, shown, 40, grammar=grammar, hand_off=True) for pair in (plain, drafting)]
    assert plain.tokens(ids[0]) == drafting.tokens(ids[1])
    assert plain.toolkit.tokenizer.decode(plain.tokens(ids[0])).startswith("the ")
    repeating = {"logit_bias": {7: 100.0}}
    assert drafting.tokens(run(drafting, shown, 20, **repeating)) == [7] * 20
    assert any(update.drafted for each in drafting.updates.values() for update in each)


def test_image_tokens_without_an_image_are_ordinary_tokens(idefics):
    pair, token = Pair(idefics.folder), idefics.image_token
    shown = idefics.show("<image>", A)
    run(pair, shown)
    bare = shown._replace(images=())
    id = run(pair, bare, hand_off=True)
    assert (pair.tokens(id), pair.report(id).cached_tokens) == (idefics.greedy(bare, 8), 0)
    assert pair.tokens(run(pair, shown, 40, logit_bias={token: 100.0})) == [token] * 40


def _changed(images, index, **fields):
    (tiles,) = map(list, images)
    tiles[index] = replace(tiles[index], **fields)
    return (tuple(tiles),)


@pytest.mark.parametrize("hand_off", [False, True])
def test_a_bad_image_fails_only_its_request(idefics, hand_off):
    pair = Pair(idefics.folder)
    good, shown = idefics.show("<image>", B), idefics.show("Look: <image>", A)
    images, (first, *_, last) = shown.images, shown.images[0]
    faults = [
        (_changed(images, 1, pixels=first.pixels), "do not match its name"),
        (_changed(images, 1, pixels=b"short"), "do not match its name"),
        (with_pixels(images, lambda _: b""), "pixels are missing"),
        (_changed(images, 0, start=first.start - 1, end=first.end - 1), "image tokens"),
        (_changed(images, 0, end=first.end - 1), "length"),
        (_changed(images, 0, start=-30, end=-5), "overlap"),
        (images * 2, "overlap"),
        (_changed(images, -1, start=last.end + 1, end=last.end + 26), "past the prompt"),
    ]
    for bad, reason in faults:
        pair.decode.handle(GATEWAY, Flush())
        pair.prefill.handle(GATEWAY, Flush())
        beside = submit(pair, good, hand_off=hand_off)
        id = run(pair, shown._replace(images=bad), hand_off=hand_off)
        assert reason in pair.updates[id][-1].error
        assert pair.tokens(beside) == idefics.greedy(good, 8)
        pair.assert_at_rest()
    pair.decode.handle("prefill", TileRows(b"root", last.digest, b"short"))
    assert pair.tokens(run(pair, shown, hand_off=hand_off)) == idefics.greedy(shown, 8)


def test_prefill_hands_rows_on_without_waiting_for_the_device(idefics):
    pair, shown, callbacks = Pair(idefics.folder), idefics.show("<image>", A), []
    pair.prefill.when_written = callbacks.append
    assert pair.tokens(run(pair, shown, hand_off=True)) == idefics.greedy(shown, 8)
    assert not pair.messages(TileRows)
    (send,) = callbacks
    send()
    assert [rows.digest for rows in pair.messages(TileRows)] == [shown.images[0][-1].digest]


def test_prefill_checks_a_fetchs_images_against_its_names(idefics):
    pair, shown = Pair(idefics.folder), idefics.show("<image>", A)
    pair.holds = lambda _, message: isinstance(message, Fetch)
    run(pair, shown, hand_off=True)
    (fetch,) = pair.messages(Fetch)
    for images in ((), idefics.show("<image>", B).images, shown.images * 2):
        pair.prefill.handle("decode", replace(fetch, compute=replace(fetch.compute, images=images)))
    assert len(pair.messages(FetchFailed)) == 3
    assert pair.prefill.is_idle


def test_a_text_model_refuses_images(idefics, llama):
    pair, shown = Pair(llama.folder), idefics.show("<image>", A)
    id = run(pair, shown._replace(tokens=[5] * len(shown.tokens)))
    assert "takes no images" in pair.updates[id][-1].error


def test_random_batches_equal_transformers(idefics):
    rng = random.Random(0)
    pair = Pair(idefics.folder, True, max_step_tokens=110, max_total_tokens=60 * PAGE)
    for _ in range(4):
        prompts = []
        for _ in range(3):
            pictures = rng.choices([A, B, picture(3, (20, 90))], k=rng.randint(1, 2))
            text = "".join(INTRO[: rng.choice([0, 3, 40])] + "<image>" for _ in pictures)
            prompts.append(idefics.show(text, *pictures))
        ids = [submit(pair, shown, 4, hand_off=rng.random() < 0.5) for shown in prompts]
        pair.settle()
        assert [pair.tokens(id) for id in ids] == [idefics.greedy(shown, 4) for shown in prompts]
    pair.assert_at_rest()


def test_the_towers_weights_are_part_of_the_fingerprint(idefics, tmp_path):
    shutil.copytree(idefics.folder, tmp_path, dirs_exist_ok=True)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.vision_model.post_layernorm"
    save_file(tensors | {f"{name}.bias": torch.ones(32)}, tmp_path / "model.safetensors")
    assert make_runner(str(tmp_path)).fingerprint != make_runner(idefics.folder).fingerprint
    del tensors[f"{name}.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=name):
        make_runner(str(tmp_path))


def test_dummy_weights_are_the_same_on_every_worker(idefics):
    shown = idefics.show("<image>", A)
    pairs = [Pair(idefics.folder, load_format="dummy") for _ in range(2)]
    ids = [run(pair, shown, hand_off=bool(x), top_logprobs=0) for x, pair in enumerate(pairs)]
    first, second = (p.updates[id][0].logprobs[0].value for p, id in zip(pairs, ids, strict=True))
    assert first == pytest.approx(second, abs=1e-5)


def test_half_precision_rows_are_handed_on(idefics):
    pair, shown = Pair(idefics.folder, dtype="bfloat16"), idefics.show("<image>", A)
    id = run(pair, shown, 1, hand_off=True, top_logprobs=0)
    (token,), (logprob,) = pair.tokens(id), pair.updates[id][0].logprobs
    exact = idefics.prompt_logprobs(shown._replace(tokens=[*shown.tokens, token]))[-1]
    assert (logprob.value, tiles_run(pair)) == (pytest.approx(exact, abs=0.2), (5, 0))


def test_a_prefill_worker_imports_transformers_only_for_a_tower():
    imports = "import sys, kvrelay.worker.process, kvrelay_prefill.engine"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; sys.exit('transformers' in sys.modules)"], check=True
    )


@pytest.mark.gpu
def test_on_a_gpu_beside_graphs(idefics, monkeypatch):
    # By default cuDNN rounds a float32 convolution's inputs to TF32, which can change a token.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pair = Pair(idefics.folder, True, device="cuda", dtype="float32", max_step_tokens=64)
    prompts = [idefics.show(INTRO + "<image>?", each) for each in (A, B)]
    ids = [submit(pair, shown, hand_off=bool(x)) for x, shown in enumerate(prompts)]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [idefics.greedy(shown, 8) for shown in prompts]
