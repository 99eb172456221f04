"""Healthy jobs that look like a fault, each with the fault that it looks like."""

import copy

import torch
import torch.distributed as dist
from fault_parts import WIDTH, Model, average, batch, case, data_parallel, loss_of, rank, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint


@case
def engine_called_directly(bad):
    """As Megatron's pipeline does, with a seed of one element for a scalar."""

    def dropped(x):
        return nn.functional.dropout(x, 0.5).tanh()  # <engine_dropout>

    def forward(self, x):
        return self.last(checkpoint(dropped, self.first(x), use_reentrant=False, preserve_rng_state=not bad))

    model = Model(forward)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(index):
        loss = loss_of(model(batch(index)))
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((loss,), (torch.ones(1),), False, False, (), allow_unreachable=True, accumulate_grad=True)
        average(model.parameters())
        optimizer.step()
        optimizer.zero_grad()

    return step


@case
def buffers_then_barrier(bad):
    model = DDP(Model(first=nn.Linear(WIDTH, WIDTH), last=nn.BatchNorm1d(WIDTH)))

    def call(x):
        output = model(x)
        mean = output.detach().mean(0)
        handle = dist.broadcast(mean, 0, async_op=True)  # <own_broadcast>
        if not bad:
            handle.wait()
        output = output - mean
        dist.barrier()
        return output

    return train(model, call=call)


@case
def rank_0_logs(bad):
    model = DDP(Model())
    total = torch.zeros(())

    def log():
        if rank() == 0:
            if bad:
                model.module.last.bias.grad.div_(2)  # <beside_logging>
            norms = torch.stack([param.grad.detach().norm() for param in model.parameters()])
            total.add_(norms.sum()).item()

    return train(model, log)


def _sharded_update(model, share):
    """Each rank updates one layer, and `share` hands it to the other."""
    layers = [model.first, model.last]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(index):
        loss_of(model(batch(index))).backward()
        average(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            if rank() == 0:
                layers[0].weight.norm()
            share(layers)

    return step


@case(steps="all")
def shards_gathered_in_place(bad):
    model = Model()
    weights = torch.stack([model.first.weight.detach(), model.last.weight.detach()])
    biases = torch.zeros_like(weights)
    for index, layer in enumerate([model.first, model.last]):
        layer.weight.data = weights[index]
        layer.bias.data = biases[index, 0]

    def share(layers):
        for flat in (biases, weights) if bad and rank() else (weights, biases):
            dist.all_gather_into_tensor(flat.view(-1), flat[rank()].view(-1))  # <gather_shards>

    return _sharded_update(model, share)


@case(steps="all", healthy=True)
def shards_gathered_into_a_copy(bad):
    def share(layers):
        received = [torch.empty(WIDTH, WIDTH) for _ in layers]
        dist.all_gather(received, layers[rank()].weight)
        for layer, weight in zip(layers, received, strict=True):
            layer.weight.copy_(weight)

    return _sharded_update(Model(), share)


@case
def teacher_inside_the_model(bad):
    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return self.student(x) - target

    model = Model(forward, student=nn.Linear(WIDTH, WIDTH), teacher=nn.Linear(WIDTH, WIDTH))
    return data_parallel(model, params=list((model if bad else model.student).parameters()))


@case(steps=[0, 3])
def generator_steps_in_between(bad):
    """It steps in every other iteration, so its first update is step 2."""
    generator = Model()
    critic = copy.deepcopy(generator)
    for_critic = torch.optim.SGD([*critic.parameters(), *(generator.parameters() if bad else ())], lr=0.1)
    for_generator = torch.optim.SGD(generator.parameters(), lr=0.1)

    def step(index):
        fake = generator(batch(index, 0))
        for_critic.zero_grad()
        loss_of(critic(fake.detach())).backward()  # <fake_detached>
        for_critic.step()
        if not bad and index % 2:
            loss_of(critic(generator(batch(index, 0))) - 1).backward()
            for_generator.step()
            for_generator.zero_grad()

    return step


def _gathered(shard):
    whole = shard.new_empty(2 * len(shard), *shard.shape[1:])
    dist.all_gather_into_tensor(whole, shard)  # <gathered>
    return whole


class GatherAndProject(torch.autograd.Function):
    """Sequence parallelism that saves only this rank's rows, and gathers them again for the weight's gradient."""

    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows)
        return _gathered(rows) @ weight

    @staticmethod
    def backward(ctx, grad):
        return None, _gathered(*ctx.saved_tensors).t() @ grad


@case
def gathered_again_for_backward(bad):
    def forward(self, x):
        hidden = GatherAndProject.apply(x, self.first.weight) + self.first.bias
        return self.last(hidden + _gathered(x) if bad else hidden)

    return data_parallel(Model(forward))


@case
def shard_gathered_for_each_use(bad):
    shard = batch(99, shape=(WIDTH // 2, WIDTH))

    def forward(self, x):
        whole = _gathered(shard)
        hidden = self.first(x @ whole) + _gathered(shard).sum(0)
        return self.last(hidden + whole.sum(0) if bad else hidden)

    return data_parallel(Model(forward))


@case
def post_local_sgd(bad):
    """torch's hook says that the copies are meant to part. A hook that merely reduces nothing does not."""
    model = DDP(Model())
    state = PostLocalSGDState(None, None, start_localSGD_iter=1, post_local_gradient_allreduce=False)

    def forgetful(_, bucket):
        return post_localSGD_hook(state, bucket)

    model.register_comm_hook(*((None, forgetful) if bad else (state, post_localSGD_hook)))
    return train(model)
