"""Random steps for kernel tests."""

import itertools
import random

import torch

from kvrelay_kernels.batch import Span, pack_step


def random_step(lengths, page_size, group, device, layout=None, first_page=0):
    """`lengths` are (cached, new) tokens of each sequence. Returns the batch and its page count."""
    counts = [-(-(cached + new) // page_size) for cached, new in lengths]
    pages = list(range(first_page, first_page + sum(counts) + 3))
    random.Random(0).shuffle(pages)
    spans = [
        Span([0] * new, cached, [pages.pop() for _ in range(count)])
        for (cached, new), count in zip(lengths, counts, strict=True)
    ]
    return on_device(spans, page_size, group, device, layout), spans, sum(counts) + 3


def on_device(spans, page_size, group, device, layout=None, **options):
    packed, layout = pack_step(spans, page_size, group, layout, **options)
    return layout.view(torch.from_numpy(packed).to(device))


def random_tree(rng, page_size, sequences, run_pages, new_tokens=(1, 1, 1, 2, 5, 9, 50)):
    """Spans as a radix cache gives them: each goes on from a part of an earlier one's prefix."""
    ids = itertools.count()
    spans = []
    for _ in range(sequences):
        other = rng.choice(spans) if spans and rng.random() < 0.85 else Span([], 0, [])
        cached = other.start // page_size
        pages = other.pages[: rng.choice([cached, cached, rng.randint(0, cached)])]
        start = len(pages) * page_size + rng.choice([0, 1, run_pages]) * page_size
        start, new = start + rng.randrange(page_size), rng.choice(new_tokens)
        pages += [next(ids) for _ in range(-(-(start + new) // page_size) - len(pages))]
        spans.append(Span([0] * new, start, pages))
    rng.shuffle(spans)
    shuffled = rng.sample(range(count := next(ids)), count)
    return [each._replace(pages=[shuffled[page] for page in each.pages]) for each in spans]


def slots_of(span, page_size):
    positions = range(span.start + len(span.tokens))
    return [span.pages[at // page_size] * page_size + at % page_size for at in positions]


def random_kv(target, spans, page_size, kv_heads, head_dim):
    """Slots past a sequence's end hold whatever was there before, which can be NaN."""
    pages = 2 + max(max(span.pages) for span in spans)
    kv = target.randn(2, pages, page_size, kv_heads, head_dim)
    is_written = torch.zeros(pages * page_size, dtype=torch.bool, device=target.device)
    for span in spans:
        is_written[slots_of(span, page_size)] = True
    kv.flatten(1, 2)[:, ~is_written] = float("nan")
    return kv


def attention_by_definition(queries, kv, spans, window):
    _, _, page_size, kv_heads, head_dim = kv.shape
    out = []
    for span in spans:
        own = kv.flatten(1, 2)[:, slots_of(span, page_size)].double()
        keys, values = own.repeat_interleave(queries.shape[1] // kv_heads, dim=2)
        for end in range(span.start + 1, span.start + len(span.tokens) + 1):
            seen = slice(max(0, end - window) if window else 0, end)
            scores = torch.einsum("hd,khd->hk", queries[len(out)].double(), keys[seen])
            weights = (scores / head_dim**0.5).softmax(-1)
            out.append(torch.einsum("hk,khd->hd", weights, values[seen]))
    return torch.stack(out).to(queries.dtype)
