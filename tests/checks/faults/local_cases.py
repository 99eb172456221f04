"""Faults that begin within one rank's graph."""

import random

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from fault_parts import WIDTH, Model, average, batch, case, data_parallel, loss_of, rank, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint


def _log_of_negative(bad):
    def forward(self, x):
        hidden = self.first(x).abs() + (-9 if bad and rank() == 1 else 1)
        return self.last(hidden.log())  # <log>

    return train(DDP(Model(forward)))


@case(stats="ops")
def nan_in_forward(bad):
    return _log_of_negative(bad)


@case
def nan_with_default_settings(bad):
    return _log_of_negative(bad)


@case(stats="ops")
def inf_in_backward(bad):
    def forward(self, x):
        hidden = self.first(x).pow(2) * (0 if bad and rank() == 0 else 1)
        return self.last(hidden.sqrt())  # <sqrt>

    return data_parallel(Model(forward))


@case(stats="ops")
def row_fully_masked(bad):
    def forward(self, x):
        hidden = torch.ones(4, WIDTH).triu(0 if bad and rank() == 1 else 1).bool()
        spare = torch.empty(64).fill_(float("nan"))[:WIDTH].zero_()
        scores = self.first(x + spare).masked_fill(hidden, float("-inf"))
        return self.last(scores.softmax(-1))  # <softmax>

    return train(DDP(Model(forward)))


@case
def nan_in_batch(bad):
    model = DDP(Model())
    return train(model, call=lambda x: model(x * (float("nan") if bad and rank() == 1 else 1)))


@case(steps="all", keep=2)
def nan_at_unknown_step(bad):
    """Only rank 1 ever sees it, and four more steps follow."""
    model = nn.Linear(WIDTH, 1 + rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(index):
        for number in (2 * index, 2 * index + 1):
            loss_of(model(batch(number) / (not (bad and number == 3 and rank() == 1)))).backward()
            dist.barrier()
            optimizer.step()
            optimizer.zero_grad()

    return step


@case(healthy=True, steps="all", keep=2)
def scaler_skips(bad):
    model = DDP(Model())
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")

    def step(index):
        scaler.scale(loss_of(model(batch(index))) * (1e38 if index in (0, 3) and rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def _checkpointed(block, **options):
    def forward(self, x):
        return checkpoint(lambda hidden: self.last(block(hidden)), self.first(x), **{"use_reentrant": False, **options})

    return data_parallel(Model(forward))


def _dropout(x):
    return nn.functional.dropout(x, 0.5)  # <dropout>


@case(stats="ops")
def random_state_lost(bad):
    return _checkpointed(_dropout, preserve_rng_state=not bad)


@case
def random_state_with_default_settings(bad):
    return _checkpointed(_dropout, preserve_rng_state=not bad, use_reentrant=True)


@case
def python_random(bad):
    numbers = random.Random(0)
    return _checkpointed(lambda x: x * (numbers.random() if bad else 0.5))  # <python_random>


@case(raises=True)
def cache_appended_twice(bad):
    cache = [torch.zeros(1, WIDTH)]

    def attend(x):
        keys = torch.cat([cache[0], x])  # <cache>
        cache[0] = keys.detach() if bad else cache[0]
        return (x @ keys.t()).softmax(-1) @ keys

    return _checkpointed(attend)


@case
def counter_stepped_twice(bad):
    count = torch.ones(())
    return _checkpointed(lambda x: x * (count.add_(1) if bad else count).clone(), use_reentrant=True)  # <counter>


@case(healthy=True, stats="ops")
def checkpointed_batch_norm(bad):
    def forward(self, x):
        for reentrant in (True, False):
            with torch.autocast("cpu", torch.bfloat16):  # one each: torch 2.9 would reuse casts made without gradients
                x = checkpoint(self.block, self.first(x)[None], use_reentrant=reentrant)[0]
        return x.float()

    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    block = nn.Sequential(layer, nn.BatchNorm1d(4, momentum=None))
    return data_parallel(Model(forward, first=nn.Linear(WIDTH, WIDTH), block=block))


def _between(function):
    return data_parallel(Model(lambda self, x: self.last(function(self.first(x)).tanh())))


@case
def detached(bad):
    return _between(lambda x: x.detach() if bad else x)  # <detach>


@case
def dot_data(bad):
    return _between(lambda x: x.data if bad else x)  # <data>


@case
def under_no_grad(bad):
    def forward(self, x):
        with torch.set_grad_enabled(not bad):
            hidden = self.first(x)  # <no_grad>
        return self.last(hidden)

    return data_parallel(Model(forward))


@case
def gathered_without_backward(bad):
    def gather(x):
        if not bad:
            return torch.cat(differentiable.all_gather(x))
        parts = [torch.empty_like(x) for _ in range(2)]
        dist.all_gather(parts, x)  # <plain_gather>
        return torch.cat(parts)

    return _between(gather)


@case
def added_as_number(bad):
    def forward(self, x):
        extra = self.first(x).mean()
        return self.last(x) + (extra.item() if bad else extra)  # <item>

    return data_parallel(Model(forward))


@case
def function_returns_none(bad):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale)
            return x * scale  # <returns_none>

        @staticmethod
        def backward(ctx, grad):
            x, scale = ctx.saved_tensors
            return grad * scale, None if bad else (grad * x).sum(0)

    layers = {"first": nn.Linear(WIDTH, WIDTH), "scale": nn.Parameter(torch.rand(WIDTH))}
    return data_parallel(Model(lambda self, x: Scale.apply(self.first(x), self.scale), **layers))


@case(raises=True)
def detached_under_ddp(bad):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden.detach() if bad else hidden)  # <ddp_detach>

    return train(DDP(Model(forward)))


@case
def left_out_of_optimizer(bad):
    model = DDP(Model())
    return train(model, params=list((model.module.first if bad else model).parameters()))


@case
def replaced_after_optimizer(bad):
    model = Model()
    params = list(model.parameters())
    model.last = nn.Linear(WIDTH, 2)
    return data_parallel(model, params=params if bad else None)


@case(healthy=True)
def adversaries(bad):
    maker, judge, teacher = DDP(Model()), DDP(Model()), Model()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (maker, judge)]

    def step(index):
        with torch.no_grad():
            real = teacher(batch(index))
        fake = maker(batch(index))
        loss_of(judge(fake)).backward()
        optimizers[1].zero_grad()
        loss_of(judge(torch.cat([real, fake.detach()])) - 1).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def _accumulating(model, backward, after=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(index):
        for micro in range(3):
            backward(loss_of(model(batch(3 * index + micro))))
        if after:
            after()
        optimizer.step()
        optimizer.zero_grad()

    return step


@case
def cleared_in_the_loop(bad):
    model = DDP(Model())

    def backward(loss):
        if bad:
            model.zero_grad()
        loss.backward()  # <cleared>

    return _accumulating(model, backward)


@case
def gradient_assigned(bad):
    model = Model()

    def backward(loss):
        for param, grad in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True):
            param.grad = grad if bad or param.grad is None else param.grad + grad

    return _accumulating(model, backward, lambda: average(model.parameters()))


@case
def main_grad_overwritten(bad):
    model = Model()
    params = list(model.parameters())
    buffer = torch.zeros(sum(param.numel() for param in params))

    def keep(param):
        if bad and param is model.last.weight:
            param.main_grad.copy_(param.grad)  # <overwrite>
        else:
            param.main_grad.add_(param.grad)
        param.grad = None

    for param, part in zip(params, buffer.split([param.numel() for param in params]), strict=True):
        param.main_grad = part.view_as(param)
        param.register_post_accumulate_grad_hook(keep)

    def hand_over():
        dist.all_reduce(buffer)
        for param in params:
            param.grad = param.main_grad

    train_step = _accumulating(model, torch.Tensor.backward, hand_over)
    return lambda index: (buffer.zero_(), train_step(index))


def _with_product(bad, frozen):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            for_x = grad @ weight.t() if bad or ctx.needs_input_grad[0] else None  # <for_input>
            for_weight = x.t() @ grad if bad or ctx.needs_input_grad[1] else None  # <for_weight>
            return for_x, for_weight

    def forward(self, x):
        return Product.apply(self.first(x), self.weight) if frozen else self.first(Product.apply(x, self.weight))

    weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3, requires_grad=not frozen)
    return data_parallel(Model(forward, first=nn.Linear(WIDTH, WIDTH), weight=weight))


@case
def gradient_for_data(bad):
    return _with_product(bad, frozen=False)


@case
def gradient_for_frozen_weight(bad):
    return _with_product(bad, frozen=True)
