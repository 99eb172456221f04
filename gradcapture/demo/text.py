"""Training text that needs no download: the language reference that ships with Python for `help()`."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor

from gradcapture.demo.choices import BATCH, CONTEXT


def batches(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless (characters, next characters). Every rank draws the same whole batch, and then takes its part."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    text = torch.frombuffer(bytearray(" ".join(words), "ascii", "ignore"), dtype=torch.uint8)
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
        windows = text[starts + torch.arange(CONTEXT + 1)].long()
        yield windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
