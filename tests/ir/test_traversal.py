import random

from gradcapture.ir import Node, Snapshot, Storage, Value
from gradcapture.ir.traversal import in_reverse_time_order, in_time_order, reachable

VALUE = Value(0, "float32", 4, (), (), 0, Storage(0, 4, "cpu", True))


def test_a_snapshot_comes_after_the_nodes_with_lower_ids_and_before_the_rest():
    rng = random.Random(0)
    for _ in range(50):
        nodes = [Node(id, "aten.neg.default") for id in sorted(rng.sample(range(12), rng.randrange(8)))]
        snapshots = [Snapshot(f"s{number}", VALUE, rng.randrange(14)) for number in range(rng.randrange(8))]
        expected = sorted([*snapshots, *nodes], key=lambda item: item.id if isinstance(item, Node) else item.at)
        assert list(in_time_order(nodes, snapshots)) == expected
        assert list(in_reverse_time_order(nodes, snapshots)) == expected[::-1]


def test_a_walk_leaves_out_its_start_and_what_lies_only_beyond_its_bounds():
    a, b, c, d, e = (Node(id, "aten.neg.default") for id in range(5))
    producers = {e: [c, d], d: [a], c: [a, b], b: [], a: []}.__getitem__
    assert reachable([e], producers) == {a, b, c, d}
    assert reachable([e, c], producers) == {a, b, c, d}
    assert reachable([e], producers, within=lambda node: node is not c) == {a, d}
