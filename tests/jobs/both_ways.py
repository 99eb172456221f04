"""Records a step with and without the recorder's backlog, and compares the graphs. As a job: both_ways.py CASE ..."""

import gc
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from msgspec import Struct, structs

import gradcapture
from gradcapture.ir import Storage, Value
from gradcapture.record.tape.backlog import Backlog
from gradcapture.record.tape.ops import Ops


def plain(item):
    """All that a part of a graph holds, in a form that compares by content."""
    if isinstance(item, Value):  # a copy that torch makes out of sight may stand as any value on the same elements
        return plain((item.dtype, item.shape, item.strides, item.offset, item.storage, item.parts, item.conj, item.neg))
    if isinstance(item, Storage):
        return (
            item.id,
            item.nbytes,
            item.device,
            item.external,
            None if dist.is_initialized() else item.freed,
        )  # gloo's threads free some
    if isinstance(item, Struct):
        return plain(structs.astuple(item))
    if isinstance(item, list | tuple):
        return [plain(each) for each in item]
    return {key: plain(each) for key, each in item.items()} if isinstance(item, dict) else repr(item)


def assert_both_ways_agree(train, stats):
    """`train(settings)` returns a graph."""
    graphs, at_once, after = [], Counter(), Ops.after
    for quick in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Ops, "after", lambda *args, quick=quick: at_once.update([quick]) or after(*args))
            if not quick:
                patch.setattr(Backlog, "takes", lambda *args: False)
                patch.setattr(Backlog, "later", lambda *args: False)
            torch.manual_seed(0)
            graphs.append(train({"formats": [], "strict": True, "stats": stats}))
    quick, slow = ([*graph.nodes, *graph.snapshots(), *graph.calls, *graph.gaps] for graph in graphs)
    assert at_once[True] < at_once[False]
    for ours, expected in zip(quick, slow, strict=True):
        assert plain(ours) == plain(expected), f"{plain(ours)} is not {plain(expected)}"
    ours, expected = ({value.id: node.id for value, node in graph.dataflow.definer.items()} for graph in graphs)
    assert ours == expected


def second_step(case):
    def train(settings):
        step, _ = case()
        step(0)
        with gradcapture.capture(**settings) as cap:
            step(1)
        return cap.graph

    return train


if __name__ == "__main__":
    from parallel_cases import CASES

    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        for stats in ("params", "ops"):
            sys.stderr.write(f"{name} {stats}\n")
            assert_both_ways_agree(second_step(CASES[name]), stats)
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()
