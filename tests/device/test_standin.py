"""The stand-in goes wrong wherever a GPU may, or else the other tests here would show nothing."""

import threading

import pytest
import torch
import torch.distributed as dist
from accelerator import on_standin


@on_standin
def test_work_is_seen_only_by_those_that_have_waited_for_it():
    standin = torch.standin
    x = torch.ones(2, device="standin")
    x.tolist()
    side = standin.Stream()
    with standin.stream(side):
        x.add_(1)
        new = x * 2
        on_its_way = x.to("cpu", non_blocking=True).fill_(0)
    assert x.tolist() == [1, 1] and new.isnan().all()
    assert on_its_way.tolist() == [0, 0] and not side.query()
    standin.current_stream().wait_stream(side)
    assert x.tolist() == [2, 2] and new.tolist() == [4, 4] and on_its_way.tolist() == [2, 2]


@on_standin
def test_backward_has_its_own_thread_and_a_graph_capture_allows_no_sync():
    threads = []
    x = torch.ones(1, device="standin:1", requires_grad=True)
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    (x * 2).backward()
    assert x.grad.item() == 2 and threads != [threading.get_ident()]
    torch.standin.STANDINGraph().capture_begin()
    with pytest.raises(RuntimeError, match="stream is capturing"):
        x.item()


@on_standin(ranks=2)
def test_a_wait_holds_up_the_stream_and_covers_the_groups_earlier_collectives():
    first, second, third = (torch.ones(1, device="standin") for _ in range(3))
    works = [dist.all_reduce(each, async_op=True) for each in (first, second, third)]
    with torch.standin.counting() as counts:
        works[1].wait()
    assert counts["syncs"] == 0 and not works[1].is_completed()
    assert (first.item(), second.item(), third.item()) == (2, 2, 1)
