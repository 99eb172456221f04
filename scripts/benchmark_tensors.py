"""The parts of benchmark.py that are about a model's tensors, and not its ops."""

import gc
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradcapture
from gradcapture.torchapi.fingerprint.device import DeviceMeter, read_back
from gradcapture.torchapi.fingerprint.pieces import pieces_of


class Counting(TorchDispatchMode):
    """Counts the ops on meta tensors, and answers a read of one with zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            self.counts["reads"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        self.counts["views" if is_view else "ops"] += 1
        return func(*args, **kwargs)


def launches() -> None:
    """The weights before and after, the gradients, and the tokens, logits and loss of 8,192 tokens."""
    width, hidden, key_width, vocabulary, tokens = 4096, 14_336, 1024, 128_256, 8192
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    weights = [(vocabulary, width), *layer * 32, (width,), (vocabulary, width)]
    shapes = [*weights * 3, (1, tokens), (1, tokens, vocabulary), ()]
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    meter = DeviceMeter()
    with Counting() as mode:
        for slot, tensor in enumerate(tensors):
            meter.add(slot, pieces_of(tensor) or [])
        results = read_back([meter])
    size = sum(tensor.numel() for tensor in tensors[: len(weights)])
    print(f"  {len(results)} fingerprints for {size / 1e9:.2f}B parameters:", end=" ")
    print(", ".join(f"{mode.counts[kind]:,} {kind}" for kind in ("ops", "views", "reads")))


def median_seconds(tasks: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(rounds + 1):
        for name, task in tasks.items():
            gc.collect()
            start = time.perf_counter()
            task()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


class Matrices(nn.Module):
    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.square().mean() for weight in self.weights]).sum()

    def captured_step(self, stats: str) -> None:
        settings: dict[str, Any] = {"stats": stats, "formats": [], "strict": True}
        self.optimizer.zero_grad()
        with tempfile.TemporaryDirectory() as folder, gradcapture.capture(self, dir=folder, **settings):
            self().backward()
            self.optimizer.step()


def _against_norms(label: str, model: Matrices) -> None:
    """A step measures the weights, the gradients, and the weights again."""

    def norms() -> None:
        weights = [weight.detach() for weight in model.weights]
        torch._foreach_norm([*weights, *(weight.grad for weight in model.weights), *weights])

    tasks = {"with": lambda: model.captured_step("params"), "without": lambda: model.captured_step("none")}
    seconds = median_seconds({**tasks, "norms": norms}, rounds=9)
    added = seconds["with"] - seconds["without"]
    each = added / (3 * sum(weight.numel() for weight in model.weights)) * 1e9
    print(f"  {label}: {added / seconds['norms']:.1f} x _foreach_norm, {each:.1f} ns an element")


def fingerprints() -> None:
    _against_norms("32 of 1,024 x 1,024", Matrices([(1024, 1024)] * 32))
    _against_norms("half of them 72 x 14,336", Matrices([(1024, 1024), (72, 14_336)] * 16))


def parameters() -> None:
    few, many = Matrices([(4, 4)] * 500), Matrices([(4, 4)] * 5000)
    seconds = median_seconds(
        {"few": lambda: few.captured_step("params"), "many": lambda: many.captured_step("params")}, 9
    )
    print(f"  5,000 take {seconds['many']:.2f} s, {seconds['many'] / seconds['few']:.1f} x what 500 take")
