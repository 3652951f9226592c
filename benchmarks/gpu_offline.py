"""Taking the data and the missing packages to a machine that has torch and no network."""

import io
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]

# What gpu.py needs beyond a usual image for deep learning. docs/gpu.md lists what that must hold.
_PACKAGES = (
    "annotated-types",
    "platformdirs",
    "pyautoattack",
    "pydantic",
    "pydantic-core",
    "setuptools",
    "torchattacks",
    "typing-extensions",
    "typing-inspection",
)
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def pack(folder: Path, python: str) -> None:
    """Writes seed 0 of cifar10-lt, and wheels of the versions that are installed here."""
    export = ["export", "--suite=cifar10-lt", "--profile=paper", "--seed=0", f"--out={folder / 'data'}"]
    subprocess.run([sys.executable, "-m", "bench", *export], check=True)
    for wheel in folder.glob("wheels/*.whl"):
        wheel.unlink()
    download = ["download", "--no-deps", "--only-binary=:all:", f"--dest={folder / 'wheels'}"]
    download += [f"--python-version={python}", *(f"--platform={platform}" for platform in _PLATFORMS)]
    subprocess.run([*_PIP, *download, *(f"{name}=={version(name)}" for name in _PACKAGES)], check=True)
    for wheel in folder.glob("wheels/pyautoattack-*.whl"):
        _drop_example_weights(wheel)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} holds {size / 2**20:.1f} MiB.")


def _drop_example_weights(wheel: Path) -> None:
    """pyautoattack's wheel holds 42 MB of weights for its example, which the library never reads."""
    with ZipFile(io.BytesIO(wheel.read_bytes())) as whole, ZipFile(wheel, "w") as slim:
        for member in whole.infolist():
            if not member.filename.endswith(".pt"):
                slim.writestr(member, whole.read(member))


def install(packed: Path, work: Path) -> Path:
    """Returns a folder for PYTHONPATH. The checkout is installed afresh, in case it was edited."""
    site = work / "site"
    command = [*_PIP, "install", "--no-index", "--no-deps", "--no-compile", "--upgrade", f"--target={site}"]
    if not site.exists():
        subprocess.run([*command, *packed.glob("wheels/*.whl")], check=True)
    with_setuptools = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([*command, "--no-build-isolation", ROOT], check=True, env=with_setuptools)
    return site
