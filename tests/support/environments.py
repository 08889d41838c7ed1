"""What slow tests and benchmarks need beyond .venv, installed into .cache on first use."""

import shutil
import subprocess
import sys

from filelock import FileLock

from tests.support.models import ROOT

CACHE = (ROOT / ".cache").resolve()


def programs(name, *packages):
    """The bin folder of these conda-forge packages."""
    folder = CACHE / name
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", folder, "-c", "conda-forge"]
    return _once(folder, [[*create, *packages]])


def environment(name, *installs, python=sys.executable):
    """The bin folder of a virtual environment. Each of `installs` is one `pip install`'s arguments.

    Run it with PYTHONPATH=ROOT to give it this checkout.
    """
    folder = CACHE / name
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
    return _once(folder, [[python, "-m", "venv", folder], *([*pip, *one] for one in installs)])


def _once(folder, commands):
    folder.parent.mkdir(exist_ok=True)
    stamp = folder / ".installed"
    recipe = repr([[str(word) for word in command[1:]] for command in commands])
    with FileLock(f"{folder}.lock"):
        if not (stamp.exists() and stamp.read_text() == recipe):
            shutil.rmtree(folder, ignore_errors=True)
            for command in commands:
                subprocess.run(command, check=True, stdout=2)
            stamp.write_text(recipe)
    return folder / "bin"
