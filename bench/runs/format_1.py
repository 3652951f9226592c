"""Finding and migrating the runs of format 1, which named code by the text of its files.

That text included the files of any built-in base class, so format_1_trainers.json keeps those as they were.
"""

import ast
import inspect
import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench._util.hashing import digest
from bench.core.modality import FOLDER_CONTENT, HUB_REVISION, modality_of
from bench.errors import BenchError
from bench.images.models import installed_models
from bench.plugins.registry import Registry, load_entry_point
from bench.plugins.versions import declared_hash, is_built_in
from bench.records.record import Record, load_record
from bench.runs.examination import Findings
from bench.runs.plan import Job
from bench.settings import Settings

# Built-in defences have gained these fields since. At these values, they train as they did.
_LATER_FIELDS = {
    "start": "suite",
    "images_per_draw": 8,
    "boost_first_round": True,
    "boost_batch_norm": True,
    "linf_step": "sign",
}


def code_hash(job: Job) -> str:
    """Empty where no run of format 1 can be shown to have had this code."""
    cls = Registry(job.plugins).defence_class(job.method)
    released = json.loads(Path(__file__).with_name("format_1_trainers.json").read_text(encoding="utf-8"))
    trainers = set()
    files = []
    for base in cls.__mro__[:-2]:
        if is_built_in(base):
            if "name" in vars(base) and not (declared_hash(base) and vars(base)["version"] == 1):
                return ""
            trainers.add(base.__module__.rpartition(".")[2])
        elif file := getattr(sys.modules.get(base.__module__), "__file__", None):
            files.append(Path(file).resolve())
        else:
            return ""
    trainers &= released.keys()
    trainers |= {name for each in trainers for name in re.findall(r"from \.(\w+)", released[each])}
    with suppress(SyntaxError):
        sources = [released[name] for name in trainers] + _sources(files)
        return digest(digest(_hash_of_sources(sources), []), _model(job.settings))
    return ""


def hyperparameters(job: Job) -> dict[str, Any]:
    cls = Registry(job.plugins).defence_class(job.method)
    built_in = {name for base in cls.__mro__ if is_built_in(base) for name in inspect.get_annotations(base)}
    later = {name: value for name, value in _LATER_FIELDS.items() if name in built_in}
    return {name: value for name, value in job.hyperparameters.items() if later.get(name, ...) != value}


def model_hash(settings: Settings) -> str:
    _, in_file, function = settings.model.partition(".py:")
    return digest(_model(settings), function) if in_file else ""


def is_of(folder: Path, job: Job) -> bool:
    """Two methods whose names differ only in their symbols shared a folder."""
    return all(record.method == job.method for record in _records_in(folder).values())


def migrate_records(folder: Path, job: Job, findings: Findings) -> None:
    """Gives the folder's records today's names, so that they share a row with new seeds."""
    changes = {
        "code_hash": findings.code_hash,
        "model_hash": findings.model_hash,
        "identity": findings.identity,
        "hyperparameters": job.hyperparameters,
    }
    for path, record in _records_in(folder).items():
        migrated = record.model_copy(update=changes)
        migrated.save(folder / migrated.file_name)
        if migrated.file_name != path.name:
            path.unlink()


def _records_in(folder: Path) -> dict[Path, Record]:
    records = {}
    for path in folder.glob("record-*.json"):
        with suppress(BenchError):  # The run names a damaged one.
            records[path] = load_record(path)
    return records


def _model(settings: Settings) -> str:
    file, in_file, _ = settings.model.partition(".py:")
    if in_file:
        return _hash_of_sources(_sources([Path(f"{file}.py").resolve()]))
    if point := installed_models().get(settings.model):
        file = inspect.getfile(load_entry_point(point))
        return digest(point.value, _hash_of_sources(_sources([Path(file).resolve()])))
    parts = modality_of(settings).check_model(settings)
    return parts.get(HUB_REVISION) or parts.get(FOLDER_CONTENT) or (digest(parts) if parts else "")


def _sources(files: list[Path]) -> list[bytes]:
    return [file.read_bytes() for file in _with_local_imports(files)]


def _hash_of_sources(sources: Iterable[str | bytes]) -> str:
    texts = []
    for source in sources:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None
        texts.append(ast.unparse(tree))
    return digest(sorted(texts))


def _with_local_imports(paths: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    waiting = [(path, path.parent) for path in paths]
    while waiting:
        path, root = waiting.pop()
        if path in found or not path.is_file():
            continue
        found.add(path)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                stems = [root.joinpath(*alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                home = (path.parents[node.level - 1] if node.level else root).joinpath(
                    *(node.module or "").split(".")
                )
                stems = [home / alias.name for alias in node.names] + ([home] if node.module else [])
            else:
                continue
            stems += [package for stem in stems for package in stem.parents if root in package.parents]
            waiting += [
                (file, root) for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")
            ]
    return found
