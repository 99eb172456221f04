import pytest

from gradcapture.ir import Sharding
from gradcapture.ir.placement import Placement, parse_placement

STORED = {
    "Replicate": Placement("Replicate"),
    "Shard(0)": Placement("Shard", dim=0),
    "Shard(-1)": Placement("Shard", dim=-1),
    "StridedShard(1, 4)": Placement("StridedShard", dim=1, split_factor=4),
    "Partial(avg)": Placement("Partial", reduce_op="avg"),
    "FlatShard": Placement("FlatShard"),
}


@pytest.mark.parametrize("text", STORED)
def test_a_placement_reads_and_writes_its_stored_form(text):
    assert parse_placement(text) == STORED[text]
    assert str(STORED[text]) == text


@pytest.mark.parametrize("text", ["", "Shard", "Shard(x)", "NotPartial(sum)", f"Shard({'9' * 5000})"])
def test_other_text_is_unknown(text):
    assert parse_placement(text).kind == "unknown"


def test_a_sharding_pairs_each_placement_with_its_ranks():
    sharding = Sharding((4, 4), ("Replicate", "Partial(sum)"), ("dp", "tp"), ((0, 2), (0, 1)))
    assert [(axis.placement.kind, axis.ranks) for axis in sharding.mesh_axes] == [
        ("Replicate", (0, 2)),
        ("Partial", (0, 1)),
    ]
    assert sharding.is_partial
    assert not sharding.is_flat
