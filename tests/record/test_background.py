"""The process that writes the readable files: the job does not notice it, whatever becomes of it."""

import json
import socket
import threading
from pathlib import Path

import pytest
from launching import python

import gradcapture
from gradcapture.record.job import background, finisher

JOB = """
import json, os, signal, socket, time
import psutil, torch

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())

def train(steps):
    for _ in range(steps):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()

def writer():
    folder = json.dumps(os.path.abspath("out/rank0"))
    (found,) = [each for each in psutil.process_iter(["cmdline"]) if folder in " ".join(each.info["cmdline"] or ())]
    return found
"""


def run(folder, code, *settings):
    (folder / "train.py").write_text(JOB + code)
    return python("-m", "gradcapture", "run", "capture.dir=out", *settings, "train.py", cwd=folder, timeout=120)


def test_a_job_that_waits_for_or_kills_its_children_does_not_meet_it(tmp_path):
    code = """
socket.setdefaulttimeout(1e-3)
train(1)
assert not psutil.Process().children(recursive=True)
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    train(3)
"""
    assert run(tmp_path, code).stderr.count("\n") == 1
    assert all(Path(f"out/rank0/step{step}/backward.py").exists() for step in (0, 2))


@pytest.mark.parametrize("setting", ["signal.SIGPIPE, signal.SIG_DFL", "signal.SIGCHLD, signal.SIG_IGN"])
def test_its_death_is_one_line_whatever_the_job_does_about_signals(tmp_path, setting):
    code = f"""
signal.signal({setting})
train(1)
writer().kill()
time.sleep(0.5)
train(3)
"""
    said = run(tmp_path, code).stderr
    assert said.count("readable files died") == 1 and "Traceback" not in said
    assert all(gradcapture.load("out").graph(0, step).complete for step in (0, 2))


def test_training_goes_on_while_it_is_stuck_and_it_catches_up(tmp_path):
    code = """
train(1)
stuck = writer()
stuck.suspend()
try:
    train(399)
finally:
    stuck.resume()
"""
    run(tmp_path, code, "capture.steps=all", "capture.keep=2")
    assert gradcapture.load("out").steps == [398, 399] and Path("out/rank0/step399/backward.py").exists()


def test_when_it_falls_behind_it_drops_old_steps_first_and_writes_only_the_kept(tmp_path, monkeypatch):
    for step in range(20):
        (tmp_path / f"step{step}").mkdir()
        (tmp_path / f"step{step}" / "graph.gcap").touch()
    ours, theirs = socket.socketpair()
    written, heard, listen = [], threading.Event(), background._listen

    def slowly(folder, step, formats, wrt):
        if not written:
            ours.sendall(b"".join(b"begin %d\nfinish %d 0\n" % (n, n) for n in range(1, 20)) + b"close\n")
            assert heard.wait(60)
        written.append((step, sorted(path.name for path in tmp_path.glob("step*"))[:3]))

    monkeypatch.setattr(background, "_listen", lambda *args: (listen(*args), heard.set()))
    monkeypatch.setattr(finisher, "write_step_files", slowly)
    ours.sendall(b"begin 0\nfinish 0 0\n")
    with ours, theirs:
        background.serve(theirs, json.dumps([str(tmp_path), ["code"], [], 2]))
    assert written[1:] == [(18, ["step18", "step19"]), (19, ["step18", "step19"])]
