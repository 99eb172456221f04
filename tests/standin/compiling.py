"""Compiles the stand-in, once for each state of its sources and each torch."""

import hashlib
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent
BUILDS = SOURCES / "build"


def missing_tool():
    """Why it cannot be built here, if so."""
    if not shutil.which("g++"):
        return "the stand-in accelerator needs g++"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the stand-in accelerator needs Python's headers"
    return None


def library():
    digest = hashlib.sha256(f"{torch.__version__} {torch.__file__} {sysconfig.get_python_version()}".encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    path = BUILDS / f"{digest.hexdigest()[:16]}.so"
    BUILDS.mkdir(exist_ok=True)
    with FileLock(BUILDS / "lock"):
        if not path.exists():
            _compile(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def _compile(target):
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DUSE_DISTRIBUTED"]
    includes = ["-isystem", root / "include", "-isystem", sysconfig.get_path("include")]
    libraries = [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", *flags, *includes, SOURCES / "module.cpp", *libraries, "-o", target], check=True)
