"""Random steps for kernel tests."""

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
    packed, layout = pack_step(spans, page_size, group, layout)
    return layout.view(torch.from_numpy(packed).to(device)), spans, sum(counts) + 3
