"""Putting pieces together, against tensors that were cut up here."""

import itertools

import pytest
import torch

from gradcapture.checks.diff.values.fit import best_fit
from gradcapture.checks.diff.values.layouts import arrangements, poolings
from gradcapture.checks.diff.values.shards import by_placements
from gradcapture.checks.diff.values.tensors import TensorSummary
from gradcapture.ir import Sharding
from gradcapture.torchapi.fingerprint.device import fingerprint

WHOLE = torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(0))


def tensor(data, rank=0, microbatch=0, sharding=None):
    return TensorSummary(tuple(data.shape), "float32", fingerprint(data), rank, microbatch, sharding)


def take(data, relation, index):
    if relation == "copy":
        return data
    return data * (0.25, 0.75)[index] if relation == "sum" else data.chunk(2, relation)[index]


def fit(pieces):
    return best_fit(tensor(WHOLE), arrangements(tuple(WHOLE.shape), pieces, sums=True), 1e-5)


@pytest.mark.parametrize("relations", list(itertools.product([0, "copy"], [1, 2, "copy", "sum"], [0, "copy", "sum"])))
def test_two_axes_of_ranks_and_micro_batches_are_inferred_from_shapes(relations):
    def pieces(whole):
        return [
            tensor(
                take(take(take(whole, relations[0], outer), relations[1], inner), relations[2], microbatch),
                2 * outer + inner,
                microbatch,
            )
            for outer, inner, microbatch in itertools.product(range(2), repeat=3)
        ]

    assert fit(pieces(WHOLE)).agrees
    assert not fit(pieces(WHOLE.roll(1, 1))).agrees
    assert fit(pieces(WHOLE * -3)).ratio < 0


@pytest.mark.parametrize("factor", [2, -2])
@pytest.mark.parametrize("rounding", [1e-7, -1e-7])
def test_a_ratio_in_any_order_does_not_take_its_sign_from_a_sum_of_nothing(factor, rounding):
    centred = WHOLE.double() - WHOLE.double().mean()
    pieces = [tensor(factor * (centred[rank::2] + rounding), rank) for rank in range(2)]
    assert best_fit(tensor(centred + 1e-7), poolings(WHOLE.numel(), pieces), 1e-5).ratio == pytest.approx(factor)


def test_pieces_on_the_wrong_ranks_do_not_agree():
    assert not fit([tensor(part, rank) for rank, part in enumerate(WHOLE.chunk(2, 1)[::-1])]).agrees


@pytest.mark.parametrize(("placement", "weights"), [("Partial(sum)", (0.25, 0.75)), ("Partial(avg)", (0.5, 1.5))])
def test_placements_join_shards_and_partial_terms(placement, weights):
    pieces = []
    for outer, inner in itertools.product(range(2), repeat=2):
        groups = (inner, inner + 2), (2 * outer, 2 * outer + 1)
        sharding = Sharding(tuple(WHOLE.shape), ("Shard(0)", placement), ("", ""), groups, (5 * outer, 0, 0))
        pieces.append(tensor(WHOLE.split(5)[outer] * weights[inner], 2 * outer + inner, sharding=sharding))
    (whole,) = by_placements(pieces)
    assert best_fit(tensor(WHOLE), arrangements(whole.shape, [whole]), 1e-5).agrees
    assert by_placements(pieces[:3]) == []
