"""A capture from a stranger: whatever its text says, no command runs it as code, or follows it out of the folder."""

import ast
import contextlib
import json
import random
import re
import shutil
import sys

import msgspec
import pytest
from test_format import GRAPH, VERSION_1, mutated, version_1_records, write_chunk

import gradcapture
from gradcapture.cli import main
from gradcapture.errors import FormatError
from gradcapture.store import records

CODE = "".join(f"{end}\nPLANTED = open('planted', 'w')  # " for end in ("", "'", '"', '"""', "]:", "):"))
CODE += "</script><script>PLANTED()</script>"
RECORDS = version_1_records()
FIELDS = sorted(
    {
        (type(record).__name__, field)
        for record in RECORDS
        for field in record.__struct_fields__
        if '"' in json.dumps(msgspec.to_builtins(getattr(record, field))) and field != "data"
    }
)
opened = None


def note_opened(event, arguments):
    if opened is not None and event in ("open", "os.listdir", "os.scandir"):
        opened.append(str(arguments[0]))


sys.addaudithook(note_opened)


def planted(item, text, keep):
    """The item with `text` for each of its strings, except the `keep` that tell a record's layout."""
    if isinstance(item, str):
        return item if item in keep else text
    if isinstance(item, list | tuple):
        return [planted(each, text, keep) for each in item]
    if isinstance(item, dict):
        return {planted(key, text, keep | {"kind", "name"}): planted(each, text, keep) for key, each in item.items()}
    return item


def run_every_command(folder, capsys):
    global opened
    commands = [["info"], ["check"], ["replay"], ["diff", str(VERSION_1)], ["report", "-o", "out.html"]]
    commands += [["show", "--format", name, "-o", f"out.{name}"] for name in ("code", "py", "svg")]
    opened = []
    try:
        statuses = [main([name, str(folder), *rest]) for name, *rest in commands]
        return statuses, opened, capsys.readouterr()
    finally:
        opened = None


def check_nothing_escaped(tmp_path, capsys):
    statuses, paths, printed = run_every_command(tmp_path / "capture", capsys)
    assert set(statuses) <= {0, 1, 2} and "Traceback" not in printed.err, printed.err
    assert not (tmp_path / "planted").exists() and not [path for path in paths if "secret.safetensors" in path]
    for path in [*tmp_path.glob("out.code"), *tmp_path.glob("out.py")]:
        assert "PLANTED" not in {node.id for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Name}
    for path in [*tmp_path.glob("out.html"), *tmp_path.glob("out.svg")]:
        assert not re.search("<script>PLANTED", path.read_text())
    return statuses


@pytest.fixture
def capture(tmp_path):
    (tmp_path / "secret.safetensors").write_text("not for the capture")
    return shutil.copytree(VERSION_1, tmp_path / "capture")


def test_the_capture_as_it_is_passes_through_every_command(capture, tmp_path, capsys):
    assert 2 not in check_nothing_escaped(tmp_path, capsys) and len(list(tmp_path.glob("out.*"))) == 4


@pytest.mark.parametrize("text", [CODE, "../../../../secret.safetensors"], ids=["code", "path"])
@pytest.mark.parametrize(("kind", "field"), FIELDS)
def test_text_in_a_record_stays_text(kind, field, text, capture, tmp_path, capsys):
    plain = msgspec.msgpack.decode(msgspec.msgpack.encode(RECORDS))
    keep = {*records.Detail.__struct_fields__, *records.Collective.__struct_fields__, "observed"}
    for record, fields in zip(RECORDS, plain, strict=True):
        position = 1 + record.__struct_fields__.index(field) if type(record).__name__ == kind else len(fields)
        if position < len(fields):
            fields[position] = planted(fields[position], text, keep)
    write_chunk(capture / GRAPH, msgspec.msgpack.encode(plain))
    check_nothing_escaped(tmp_path, capsys)


@pytest.mark.parametrize("text", [CODE, "../../secret.safetensors"], ids=["code", "path"])
@pytest.mark.parametrize("field", ["config", "versions", "command", "outcome"])
def test_text_in_a_manifest_stays_text(field, text, capture, tmp_path, capsys):
    for path in capture.glob("rank*/manifest.json"):
        manifest = json.loads(path.read_text())
        keys = set(re.findall(r'"(\w+)":', path.read_text()))
        path.write_text(json.dumps({**manifest, field: planted(manifest[field], text, keys), "notes": [text]}))
    check_nothing_escaped(tmp_path, capsys)


@pytest.mark.slow
def test_records_that_load_but_make_no_sense_never_end_in_a_traceback(capture, capsys):
    generator, loaded = random.Random(1), 0
    while loaded < 20:
        write_chunk(capture / GRAPH, mutated(RECORDS, generator))
        with contextlib.suppress(FormatError):
            gradcapture.load(capture).graph()
            statuses, _, printed = run_every_command(capture, capsys)
            assert set(statuses) <= {0, 1, 2} and "Traceback" not in printed.err
            loaded += 1


def test_a_failure_that_no_check_foresaw_is_one_line_with_the_capture_and_cause(capture, capsys, monkeypatch):
    monkeypatch.setattr("gradcapture.execute.replay.machine.find_operator", lambda name: {}["abacus"])
    assert main(["replay", str(capture)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(capture) in line and "abacus" in line
