"""Ways to write the faults whose lines do not give them away. For fault_job.py; `bad=False` is the healthy twin."""

import torch
import torch.distributed as dist
from fault_parts import WIDTH, Model, average, case, rank, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

without_text = case(source_text=False)


def _logging(log):
    """A healthy job that also sends a number, which nothing in the step then uses."""
    model = Model()

    def sync():
        log(torch.ones(3))
        average(model.parameters())

    return train(model, sync)


def _launch(tensor):
    return dist.all_reduce(tensor, async_op=True)  # <in_helper>


@without_text
def bare_call(bad):
    def log(tensor):
        dist.all_reduce(tensor, async_op=bad)  # <bare_call>

    return _logging(log)


@without_text
def call_on_several_lines(bad):
    def log(tensor):
        dist.all_reduce(  # <several_lines>
            tensor,
            async_op=bad,
        )

    return _logging(log)


@without_text
def helper_result_ignored(bad):
    def log(tensor):
        handle = _launch(tensor)
        if not bad:
            handle.wait()

    return _logging(log)


@case(source_text=False, healthy=True)
def kept_for_the_next_step(bad):
    handles = []

    def log(tensor):
        if handles:
            handles.pop().wait()
        handles.append(_launch(tensor))

    return _logging(log)


@case(source_text=False, healthy=True)
def waited_through_a_future(bad):
    return _logging(lambda tensor: _launch(tensor).get_future().wait())


@case(source_text=False, healthy=True)
def polled(bad):
    def log(tensor):
        handle = _launch(tensor)
        while not handle.is_completed():
            pass

    return _logging(log)


def _joining(**options):
    model = nn.parallel.DistributedDataParallel(Model())
    step = train(model)

    def joined_step(index):
        with model.join(**options):
            step(index)

    return joined_step


@case(source_text=False, healthy=True)
def joined(bad):
    """Torch drops the handles of the collectives by which it counts the ranks that are left."""
    return _joining()


@case(source_text=False, healthy=True)
def joined_and_divided_by_the_count(bad):
    """The reducer waits for that count in C++, and reads it."""
    return _joining(divide_by_initial_world_size=False)


def _two_conversions(convert):
    """The first conversion after the weight is sound, and says so. The second is the case's."""
    mesh = init_device_mesh("cpu", (2,))

    def forward(self, x):
        hidden = DTensor.from_local(x, mesh, [Replicate()]) @ self.weight
        same_everywhere = hidden.to_local(
            grad_placements=[Replicate()],
        )
        return (convert(hidden) + same_everywhere.detach()).chunk(2)[rank()]

    weight = nn.Parameter(distribute_tensor(torch.randn(WIDTH, WIDTH), mesh, [Replicate()]))
    return train(Model(forward, weight=weight), part=0)


@without_text
def to_local_by_another_name(bad):
    leave = DTensor.to_local
    options = {} if bad else {"grad_placements": [Partial()]}
    return _two_conversions(lambda hidden: leave(hidden, **options))  # <another_name>


@without_text
def full_tensor(bad):
    pending = None if bad else [Partial()]
    return _two_conversions(lambda hidden: hidden.full_tensor(grad_placements=pending))  # <full_tensor>
