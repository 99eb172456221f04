"""Installed outside the checkout, `gradcapture launch` finds its configs and runs the demo."""

import shutil

import pytest
from doc_examples import REPOSITORY, shell
from launching import python

import gradcapture

SOURCES = ("gradcapture", "hydra_plugins", "configs", "pyproject.toml", "README.md", ".gitignore")
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installation(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    copy.mkdir()
    for name in SOURCES:
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(REPOSITORY / name, copy / name)
    if source == "git":
        shell("git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm copy", copy)
        wanted = f"git+{copy.as_uri()}"
    else:
        python("-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=copy)
        python("-m", "pip", "wheel", *OFFLINE, "--no-cache-dir", *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", *OFFLINE, "--no-cache-dir", "--target", site, wanted, cwd=tmp_path)
    shutil.rmtree(copy)
    # The checkout is installed too, so this preset shows whose configs are read.
    preset = site / "gradcapture" / "configs" / "capture" / "selective.yaml"
    preset.write_text(preset.read_text() + "steps: [1]\n")

    launch = "site/bin/gradcapture launch nproc=1 capture=selective capture.dir=out wandb=disabled"
    shell(launch, tmp_path, {"PYTHONPATH": str(site)})
    run = gradcapture.load("out")
    assert run.steps == [1] and run.graph(selected=True).gradients
    assert {node.source.file.startswith(str(site)) for node in run.graph().nodes if node.source} == {True}
    assert (site / "hydra_plugins" / "gradcapture_group.py").is_file()
