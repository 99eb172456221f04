"""A graph's edges, against a model that keeps a writer for every byte."""

import itertools
import random

import pytest

from gradcapture.ir import Node, Snapshot, Storage, Value
from gradcapture.ir.dataflow import Dataflow


def random_value(generator, id, storage):
    shape = tuple(generator.choice([0, 1, 2, 2, 3, 3, 4, 4]) for _ in range(generator.randrange(3)))
    strides = tuple(generator.choice([0, 1, 1, 2, 4, 7]) for _ in shape)
    return Value(id, "any", generator.choice([1, 4]), shape, strides, generator.choice([0, 0, 1, 5]), storage)


def bytes_of(value):
    if value.parts:
        return {byte for part in value.parts for byte in bytes_of(part)}
    indices = itertools.product(*map(range, value.shape))
    elements = (value.offset + sum(map(int.__mul__, index, value.strides)) for index in indices)
    return {(value.storage, at * value.itemsize + byte) for at in elements for byte in range(value.itemsize)}


@pytest.mark.parametrize("seed", range(4))
def test_writers_are_the_last_to_write_each_byte(seed):
    generator = random.Random(seed)
    for _ in range(50):
        storages = [Storage(id, 256, "cpu", True) for id in range(3)]
        values = [random_value(generator, id, generator.choice(storages)) for id in range(6)]
        values.append(Value(6, "any", 4, (9,), (1,), 0, Storage(3, 0, "cpu", True), parts=tuple(values[:2])))
        nodes, snapshots, expected, last = [], [], {}, {}
        for id in range(12):
            reads, writes = tuple(generator.sample(values, 2)), tuple(generator.sample(values, generator.randrange(2)))
            nodes.append(Node(id=id, op="any", reads=reads, writes=writes))
            snapshots.append(Snapshot(name="any", value=generator.choice(values), at=id + 1))
            expected[nodes[-1]] = {last[byte] for value in reads for byte in bytes_of(value) if byte in last}
            last.update((byte, nodes[-1]) for value in writes for byte in bytes_of(value))
            expected[snapshots[-1]] = {last[byte] for byte in bytes_of(snapshots[-1].value) if byte in last}
        assert Dataflow(nodes, snapshots).writers == expected
        few = generator.sample(snapshots, 2)
        assert Dataflow(nodes, few).snapshot_writers == {snapshot: expected[snapshot] for snapshot in few}


def test_a_view_too_scattered_to_follow_keeps_the_earlier_writers():
    scattered = Value(0, "int8", 1, (5000,), (2,), 0, Storage(0, 10_000, "cpu", True))
    nodes = [Node(id=id, op="any", reads=(scattered,), writes=(scattered,)) for id in range(3)]
    assert Dataflow(nodes, []).writers[nodes[2]] == set(nodes[:2])
