"""Ways to train in one process, with no process group."""

import functools

import torch
from parts import DEVICE, WIDTH, Block, Net, batch, loop, loss_of, registry
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils import checkpoint

import gradcapture

CASES, case = registry()


def _checkpointed(**options):
    model = Net(dropout=0.2)
    model.run_block = lambda block, x: checkpoint.checkpoint(block, x.requires_grad_(), **options)
    return loop(model)


@case
def checkpoint_reentrant():
    return _checkpointed(use_reentrant=True)


@case
def checkpoint_non_reentrant():
    return _checkpointed(use_reentrant=False)


@case
def checkpoint_selective():
    keep = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return _checkpointed(use_reentrant=False, context_fn=keep)


@case
def autocast():
    model = Net()
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    return loop(model)


def _scaled(**options):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, **options)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256.0)

    def step(index):
        with torch.autocast(DEVICE, torch.float16):
            loss = loss_of(model(batch(index)))
        scaler.scale(loss * (float("inf") if index == 0 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step, model.parameters


@case
def grad_scaler():
    return _scaled()


@case
def grad_scaler_fused():
    return _scaled(fused=True)


@case
def foreach():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    return loop(
        model, optimizer, before_update=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
    )


@case
def fused():
    model = Net()
    return loop(model, torch.optim.AdamW(model.parameters(), fused=True))


@case
def closure():
    model = nn.Linear(WIDTH, 2).to(DEVICE)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

    def step(index):
        def evaluate():
            optimizer.zero_grad()
            loss = loss_of(model(batch(index)))
            loss.backward()
            return loss

        optimizer.step(evaluate)

    return step, model.parameters


@case
def tied():
    model = Net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return loop(model)


@case
def several_models():
    encoder, decoder, teacher = Block().to(DEVICE), Net(), Net().requires_grad_(False)
    optimizers = torch.optim.Adam(encoder.parameters()), torch.optim.SGD(decoder.parameters(), lr=0.1)

    def step(index):
        with torch.inference_mode():
            target = teacher(batch(index))
        loss_of(decoder(encoder(batch(index))) - target.clone()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step, lambda: [*encoder.parameters(), *decoder.parameters()]


@case
def gan():
    generator, critic = Block().to(DEVICE), Net()
    for_generator = torch.optim.Adam(generator.parameters())
    for_critic = torch.optim.Adam(critic.parameters())
    softplus = nn.functional.softplus

    def step(index):
        fake = generator(torch.randn_like(batch(index)))
        for_critic.zero_grad()
        (softplus(-critic(batch(index))) + softplus(critic(fake.detach()))).mean().backward()
        for_critic.step()
        softplus(-critic(fake)).mean().backward()
        for_generator.step()
        for_generator.zero_grad()

    return step, lambda: [*generator.parameters(), *critic.parameters()]


@case
def ema_teacher():
    """The teacher is not frozen: only `no_grad` and the optimizer keep it from training."""
    student, teacher = Net(dropout=0.1), Net()
    optimizer = torch.optim.AdamW(student.parameters(), lr=0.01)

    def step(index):
        with torch.no_grad():
            target = teacher(batch(index))
        loss_of(student(batch(index)) - target).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.1)

    return step, lambda: [*student.parameters(), *teacher.parameters()]


@case
def autograd_grad():
    model = Net()
    params = list(model.parameters())
    optimizer = torch.optim.SGD(params, lr=0.1)

    def step(index):
        for param, grad in zip(params, torch.autograd.grad(loss_of(model(batch(index))), params), strict=True):
            param.grad = grad
        optimizer.step()
        optimizer.zero_grad()

    return step, model.parameters


@case
def double_backward():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(index):
        x = batch(index).requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        (loss_of(output) + loss_of(slope)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, model.parameters


@case
def sparse():
    model = nn.Embedding(10, 4, sparse=True).to(DEVICE)
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)

    def step(index):
        for micro in range(2):
            loss_of(model(torch.tensor([index, 1, 1, micro], device=DEVICE))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, model.parameters


@case
def recurrent():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(WIDTH, 4), nn.GRU(4, 4)

        def forward(self, x):
            return self.gru(self.lstm(x)[0])[0]

    return loop(Recurrent().to(DEVICE))


@case
def compiled():
    model = Net()
    model.run_block = lambda block, x: gradcapture.log_tensor(block(x), "hidden")
    return loop(torch.compile(model, fullgraph=True))


@case
def compiled_with_dropout_and_break():
    model = nn.Sequential(Block(dropout=0.2), nn.BatchNorm1d(4)).to(DEVICE)
    model[0].forward = lambda x, forward=model[0].forward: (forward(x), torch._dynamo.graph_break())[0]
    return loop(torch.compile(model))


@case
def compiled_function():
    model = nn.Linear(WIDTH, 2).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    compute_loss, update = torch.compile(lambda x: loss_of(model(x))), torch.compile(lambda: optimizer.step())

    def step(index):
        compute_loss(batch(index)).backward()
        update()
        optimizer.zero_grad()

    return step, model.parameters


@case
def compiled_aot_eager():
    return loop(torch.compile(Net(), backend="aot_eager"))


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(WIDTH, 16), function, nn.Linear(16, 2)
        self.to(DEVICE)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


@case
def flex():
    def attend(x):
        # The CPU has no backward for flex_attention, so there it sees a detached input.
        heads = (x if x.is_cuda else x.detach())[:, None]
        return x + flex_attention(heads, heads, heads, lambda score, b, h, q, k: score - (q - k).abs())[:, 0]

    return loop(Through(attend))


@case
def cond():
    return loop(Through(lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))))


@torch.library.custom_op("matrix::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().cpu().numpy() ** 3).to(x.device)


cube.register_autograd(
    lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@case
def library_op():
    return loop(Through(cube))


@case
def complex_numbers():
    def spin(x):
        square = torch.polar(x.abs() + 1, x).reshape(-1, 4, 4)
        return torch.linalg.pinv(square).real.reshape(x.shape)

    return loop(Through(spin))
