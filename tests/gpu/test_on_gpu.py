"""What only a GPU can show. The kernel tests have `gpu` cases of their own."""

import random

import pytest
import torch
import transformers

from kvrelay.protocol.messages import Origin
from kvrelay_decode.speculation import draft_model
from kvrelay_gateway.input.structured import lark
from kvrelay_kernels import reference, triton_ops
from kvrelay_kernels.batch import Span
from tests.support.engines import Pair, make_runner
from tests.support.kernels import random_step
from tests.support.models import FAMILIES, prompt
from tests.support.schemas import PERSON
from tests.support.server import Server, cached_tokens, tokens_of

pytestmark = pytest.mark.gpu


@pytest.mark.real_gpu
def test_the_top_pages_of_a_layer_of_over_2_to_the_31_elements():
    page = (16, 8, 128)
    first_page = 2**31 // (16 * 8 * 128) + 1
    batch, _, count = random_step([(0, 40), (0, 3)], 16, 4, "cuda", first_page=first_page)
    pool = torch.zeros(1, 2, first_page + count, *page, dtype=torch.bfloat16, device="cuda")
    qkv = torch.randn(43, 48, 128, device="cuda").bfloat16()
    cos_sin = torch.rand(64, 2, 64, device="cuda")
    top = torch.arange(first_page, first_page + count, dtype=torch.int32, device="cuda")

    queries = triton_ops.rope_and_store(qkv, pool[0], batch, cos_sin, None, 1e-5)
    assert not pool[:, :, :first_page].any()
    assert torch.equal(pool[0, 1].flatten(0, 1)[batch.slots.long()], qkv[:, -8:])
    torch.testing.assert_close(
        triton_ops.paged_attention(queries, pool[0], batch, None),
        reference.paged_attention(queries, pool[0], batch, None),
        atol=3e-2,
        rtol=3e-2,
    )
    data = triton_ops.gather_pages(pool, top)
    assert torch.equal(data, pool[:, :, first_page:].movedim(2, 0))
    triton_ops.scatter_pages(pool, top, -data)
    assert torch.equal(-data, pool[:, :, first_page:].movedim(2, 0))


@pytest.mark.parametrize("sequences", [3, 5, 9])
def test_padded_graphs_equal_eager_steps_and_padding_writes_nothing(llama, sequences):
    results = []
    for cuda_graphs in (True, False):
        runner = make_runner(llama.folder, device="cuda", cuda_graphs=cuda_graphs)
        for position in range(2):
            spans = [Span([page + position], position, [page + 1]) for page in range(sequences)]
            hidden = runner.run(spans)
        results.append((hidden.clone(), runner.pool))
        is_written = ~torch.isnan(runner.pool).all(dim=(0, 1, 4, 5))
        assert (
            int(is_written.sum()) == int(is_written[1 : sequences + 1, :2].sum()) == 2 * sequences
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_tokens_equal_transformers_through_graphs_and_the_hand_off(tiny, family):
    model = tiny(family)
    pair = Pair(model.folder, overlap_scheduling=True, device="cuda", max_step_tokens=64)
    prompts = [prompt(length) for length in (300, 45, 17, 1, 2)]
    batch = [pair.submit(each, 12, hand_off=True) for each in prompts]
    pair.settle()
    assert [pair.tokens(id) for id in batch] == [model.greedy(each, 12) for each in prompts]
    pair.assert_at_rest()


def test_bfloat16_logprobs_are_as_close_as_transformers_own(llama):
    tokens = prompt(300)
    pair = Pair(llama.folder, overlap_scheduling=True, device="cuda", dtype="bfloat16")
    report = pair.report(pair.generate(tokens, 0, score_from=1, top_logprobs=0))
    ours = torch.tensor([each.value for each in report.logprobs])

    picked = range(299), tokens[1:]
    exact = llama.logprobs(tokens)[picked]
    model = transformers.AutoModelForCausalLM.from_pretrained(llama.folder, dtype=torch.bfloat16)
    logits = model.cuda()(torch.tensor([tokens]).cuda()).logits[0]
    theirs = logits.detach().float().log_softmax(-1).cpu()[picked]
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("page_size", [16, 64])
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_bfloat16_logits_behind_a_shared_prefix_are_as_close_as_transformers_own(
    tiny, family, page_size, cuda_graphs
):
    """A prefix in two chunks, then tails, then decodes: split, shared and plain tiles."""
    model, prefix, tails = tiny(family), prompt(1024), [prompt(10, seed) for seed in range(6)]
    options = {"dtype": "bfloat16", "page_size": page_size, "cuda_graphs": cuda_graphs}
    runner = make_runner(model.folder, device="cuda", **options)
    pages = range(len(prefix) // page_size)
    for start in (0, 512):
        runner.run([Span(prefix[start : start + 512], start, pages)])
    ours = []
    for start, end in ((0, 7), (7, 8), (8, 9), (9, 10)):
        spans = [
            Span(tail[start:end], len(prefix) + start, [*pages, len(pages) + index])
            for index, tail in enumerate(tails)
        ]
        ours.append(runner.model.logits(runner.run(spans)).cpu().unflatten(0, (len(tails), -1)))

    @torch.no_grad()
    def reference(dtype):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=dtype)
        tokens = torch.tensor([prefix + tail for tail in tails], device="cuda")
        return theirs.to("cuda")(tokens).logits[:, len(prefix) :].float().cpu()

    exact = reference(torch.float32)
    assert (torch.cat(ours, 1) - exact).norm() <= 2 * (reference(torch.bfloat16) - exact).norm()


@pytest.mark.real_gpu
def test_the_whole_service_compiles_nothing_after_ready(llama, tmp_path):
    flags = ("--dtype", "bfloat16", "--gpu-memory-fraction", 0.4, "--max-total-tokens", 65536)
    cache = {"TRITON_CACHE_DIR": str(tmp_path)}
    with Server(llama.folder, *flags, device="cuda", env=cache) as server:
        assert server.log.count("capturing CUDA graphs") == 2
        compiled = set(tmp_path.rglob("*.cubin"))
        prompts = [prompt(length) for length in random.Random(0).sample(range(1, 2000), 200)]
        for fields in ({}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9, "logprobs": 2}):
            replies = server.complete_together(prompts, 8, **fields)
            assert {len(tokens_of(reply)) for reply in replies} == {8}
        assert compiled
        assert set(tmp_path.rglob("*.cubin")) == compiled
        server.wait_until_idle()


@pytest.mark.real_gpu
def test_the_whole_service_sizes_its_pools_and_gives_transformers_tokens(llama):
    with Server(llama.folder, "--gpu-memory-fraction", 0.3, device="cuda") as server:
        cold, warm = (server.complete(prompt(300), 20) for _ in range(2))
    assert tokens_of(cold) == tokens_of(warm) == llama.greedy(prompt(300), 20)
    assert cold["stats"]["transferred_tokens"] == cached_tokens(warm) == 256  # pages of 64


@pytest.mark.parametrize("speculative", ["ngram", "draft"])
def test_forced_runs_and_drafts_in_graphs_give_the_plain_tokens(llama, speculative, monkeypatch):
    monkeypatch.setattr(draft_model, "relative_cost", lambda *_: 0)
    draft = llama.folder if speculative == "draft" else speculative
    requests = [{"grammar": f"start: {lark.json_value(PERSON)}"}, {"logit_bias": {9: 50.0}}, {}]
    outputs = []
    for decode in ({"enable_jump_forward": False}, {"speculative": draft}):
        pair = Pair(llama.folder, overlap_scheduling=True, device="cuda", decode=decode)
        ids = [pair.submit(prompt(40), 60, **settings) for settings in requests]
        pair.settle()
        outputs.append(list(map(pair.tokens, ids)))
    assert outputs[0] == outputs[1]
    assert {each for id in ids for update in pair.updates[id] for each in update.origins} == {
        *Origin
    }


def test_adapters_in_graphs_give_pefts_tokens(llama, tmp_path):
    adapters = pytest.importorskip("tests.support.adapters")
    models = [llama, *(adapters.TinyAdapter(llama, tmp_path / str(at), at) for at in range(3))]
    pair = Pair(
        llama.folder, True, device="cuda", lora_dir=str(tmp_path), max_loras=2, max_step_tokens=32
    )
    ids = [
        pair.submit(prompt(40), 8, hand_off=True, adapter=getattr(x, "adapter", None))
        for x in models
    ]
    pair.settle()
    assert [pair.tokens(id) for id in ids] == [each.greedy(prompt(40), 8) for each in models]


def test_mtp_drafts_begin_under_overlap_and_change_no_token(tiny, tmp_path):
    model, outputs = pytest.importorskip("tests.support.mtp").WithMtp(tiny("qwen3.5"), tmp_path), []
    for decode in (None, {"speculative": "mtp"}):
        pair = Pair(model.folder, True, device="cuda", decode=decode, max_step_tokens=32)
        id = pair.generate(prompt(40), 30, hand_off=True, temperature=50)
        outputs.append(pair.tokens(id))
    assert outputs[0] == outputs[1]
    assert any(Origin.DRAFTED in update.origins for update in pair.updates[id])
