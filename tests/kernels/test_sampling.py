import math

import pytest
import torch
from llguidance.numpy import apply_token_bitmask_inplace
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvrelay_kernels import reference, triton_ops
from kvrelay_kernels.batch import SamplingBatch
from kvrelay_kernels.reference.sampling import filter_cutoff
from kvrelay_kernels.triton_ops import sampling

# temperature, top_k, top_p, min_p
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (2.5, 7, 1.0, 0.0),
    (1.5, 0, 0.6, 0.0),
    (1.3, 0, 1.0, 0.2),
    (2.0, 12, 0.7, 0.05),
]


def describe(settings, device="cpu", with_filters=True):
    table = torch.tensor(settings, device=device)
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),)).to(device)
    filters = table[:, 1:].contiguous() if with_filters else None
    return SamplingBatch(table[:, 0].contiguous(), keys, filters)


@pytest.mark.parametrize("vocab_size", [50, 9001])
@pytest.mark.parametrize("with_filters", [False, True])
def test_kernel_draws_the_twins_tokens(device, vocab_size, with_filters):
    logits = 2 * torch.randn(3 * len(SETTINGS), vocab_size, device=device)
    logits[6:12] = logits[6:12].round()  # many ties, as bfloat16 logits have
    logits[12:, ::3] = -float("inf")  # banned tokens
    batch = describe(SETTINGS * 3, device, with_filters)
    assert triton_ops.sample(logits, batch).tolist() == reference.sample(logits, batch).tolist()


@pytest.mark.parametrize("ops", [triton_ops, reference])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_broken_row_still_gives_a_valid_token(device, ops, value):
    logits = torch.randn(2, 50, device=device)
    logits[0] = value
    logits[1, ::2] = value
    for token in ops.sample(logits, describe([SETTINGS[-1]] * 2, device)).tolist():
        assert 0 <= token < 50


@pytest.mark.parametrize("setting", SETTINGS[1:])
def test_draws_follow_transformers_distribution(setting):
    temperature, top_k, top_p, min_p = setting
    logits = 2 * torch.randn(1, 30)
    warpers = [
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 30),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ]
    expected = logits
    for warper in warpers:
        expected = warper(None, expected)
    expected = expected.softmax(-1)[0]

    draws = 3000
    tokens = reference.sample(logits.expand(draws, -1), describe([setting] * draws))
    shares = tokens.bincount(minlength=30) / draws
    assert not shares[expected == 0].any()
    four_sigma = 4 * (expected * (1 - expected) / draws).sqrt()
    assert ((shares - expected).abs() <= four_sigma + 1 / draws).all()


@pytest.mark.parametrize("vocab_size", [31, 4096, 9001])
def test_masks_ban_what_llguidance_would_and_leave_other_rows_alone(device, vocab_size):
    torch.manual_seed(0)
    logits, rows = torch.randn(5, vocab_size), torch.tensor([4, 0, 2], dtype=torch.int32)
    masks = torch.randint(-(2**31), 2**31, (3, -(-vocab_size // 32)), dtype=torch.int32)
    expected = logits.clone()
    for row, mask in zip(rows, masks, strict=True):
        apply_token_bitmask_inplace(expected[row].numpy(), mask.numpy())
    for kernels in (reference, triton_ops):
        actual = logits.clone().to(device)
        kernels.apply_masks(actual, rows.to(device), masks.to(device))
        assert torch.equal(actual.cpu(), expected)


def test_the_search_ends_on_the_exact_kth_logit(device):
    neighbours = (torch.arange(40, dtype=torch.int32) + 0x3F800000).view(torch.float32)
    extremes = torch.cat([torch.randn(38), torch.tensor([-3e38, 3e38])])
    rows = torch.stack([torch.randn(40), torch.randn(40).round(), neighbours, extremes])
    top_k = torch.tensor([1, 2, 17, 40]).repeat_interleave(len(rows))
    logits, ones = rows.repeat(4, 1), torch.ones(len(top_k))
    inputs = [each.to(device) for each in (logits, ones, torch.stack([top_k, ones, 0 * ones], 1))]
    cutoffs = torch.empty_like(inputs[1])
    sampling._find_cutoffs[(len(logits),)](*inputs, cutoffs, 40, 32)
    expected = logits.sort(descending=True).values.gather(1, top_k[:, None] - 1)
    assert cutoffs.tolist() == expected.flatten().tolist()


@pytest.mark.interpreter
@pytest.mark.parametrize("setting", [(1.0, 50, 1.0, 0.0), (1.0, 0, 0.9, 0.0)])
def test_each_pass_narrows_the_search_eight_times(setting, monkeypatch):
    passes, narrow = [], sampling._narrow
    monkeypatch.setattr(sampling, "_narrow", lambda *given: passes.append(1) or narrow(*given))
    logits, batch = 3 * torch.randn(1, 128_256), describe([setting])
    assert triton_ops.sample(logits, batch).tolist() == reference.sample(logits, batch).tolist()
    distances = (logits - filter_cutoff(logits[0], *setting)).abs()
    span_in_gaps = (logits.max() - logits.min()) / distances[distances > 0].min()
    # One more pass finds that a single logit is left.
    assert 1 <= len(passes) <= math.ceil(math.log(span_in_gaps, 8)) + 1
