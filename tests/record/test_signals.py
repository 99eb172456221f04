"""What the job's signal handlers raise is the job's, even when it surfaces in our code."""

import contextlib
import functools
import random
import signal
import sys
import warnings
from inspect import CO_GENERATOR
from pathlib import Path

import pytest
import torch
from test_unchanged import process_state
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradcapture
from gradcapture import signals
from gradcapture.torchapi.private import BENEATH_RECORDER

PACKAGE = str(Path(gradcapture.__file__).parent)


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def time_out(number, frame):
    raise TimeoutError("the job's")


def forgets_its_arguments(*args):
    del args
    raise TimeoutError


def resets_itself(*args):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    int("raised further down")


class Trainer:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [
        time_out,
        forgets_its_arguments,
        resets_itself,
        Trainer(),
        Trainer().__call__,
        functools.partial(Trainer()),
    ],
)
def test_a_handler_is_known_by_its_traceback(handle, handler):
    handle(handler)
    with pytest.raises((TimeoutError, ValueError)), signals.suppress(Exception):
        signal.raise_signal(signal.SIGUSR1)


def test_another_error_is_not_a_handlers(handle):
    handle(time_out)
    with pytest.raises(FileNotFoundError) as raised:
        Path("absent").read_text()
    assert not signals.from_handler(raised.value)


@contextlib.contextmanager
def signalled(moment):
    """Sends the signal as our code makes that many'th call, which is where Python looks for one. Yields the calls."""
    calls = []

    def count(frame, event, argument):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        # A generator is also entered to be closed, where Python itself drops an exception.
        if event in ("call", "c_return") and file.startswith(PACKAGE) and not frame.f_code.co_flags & CO_GENERATOR:
            calls.append((file, name))
            if len(calls) == moment:
                signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def train(folder, moment):
    """Four steps, which go on after a timeout, with the signal in the second. Returns our calls and the timeouts."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    optimizer, caught = torch.optim.SGD(model.parameters()), []

    def step():
        try:
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
        except TimeoutError as error:
            caught.append(str(error))

    with gradcapture.attach(model, optimizer, {"dir": folder, "steps": "all", "formats": []}):
        step()
        with signalled(moment) as calls:
            step()
        step()
        step()
    return calls, caught


@pytest.mark.slow
def test_a_handlers_exception_reaches_the_job_from_any_function_of_ours(handle):
    handle(time_out)
    train("warm", None)
    places = {}
    for moment, place in enumerate(train("count", None)[0], 1):
        places.setdefault(place, []).append(moment)
    assert len(places) > 100
    before = process_state()
    for place, moments in places.items():
        moment = random.Random(0).choice(moments)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert train(str(moment), moment)[1] == ["the job's"], place
        assert len(said) <= 1 and all("signal handler" in str(each.message) for each in said), place
        assert process_state() == before, place
        last = gradcapture.load(str(moment)).steps[-1]
        assert said or gradcapture.load(str(moment)).graph(0, last).complete, "only a warning ends the capture"


@pytest.mark.parametrize("op", [torch.ops.aten.relu_.default, torch.ops.aten.empty_like.default])
def test_a_job_that_goes_on_after_a_signal_in_an_op_has_a_graph_that_says_so(handle, op):
    class Slow(TorchDispatchMode):
        gradcapture_layer = BENEATH_RECORDER

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is op:
                signal.raise_signal(signal.SIGUSR1)
            return result

    handle(time_out)
    with Slow(), gradcapture.capture(strict=True) as cap:
        x = torch.ones(2) + 1
        with pytest.raises(TimeoutError):
            op(x)
        x.sum()
    assert [gap.kind for gap in cap.graph.gaps] == ["interrupted"] and cap.graph.nodes[-1].op == "aten.sum.default"
