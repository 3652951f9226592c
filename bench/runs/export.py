"""Writing out just the examples that some runs need, for a machine without a network."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench._util.progress import Progress
from bench.core.examples import Examples, Source
from bench.core.modality import load_source
from bench.data.split import make_split
from bench.errors import BenchError
from bench.images.data_sets import IMAGE_NAMES, IMAGE_SETS
from bench.images.export_file import (
    DamagedExportError,
    Export,
    ExportedPart,
    Header,
    export_path,
    read_export,
    write_export,
)
from bench.runs.plan import Job
from bench.settings import TUNABLE, Settings


@dataclass(frozen=True, kw_only=True)
class _WatchedExamples(Examples):
    """Notes the rows that are taken from it, so that the split itself says what it needs."""

    whole: Examples
    taken: NDArray[np.bool_]

    def __getitem__(self, rows: slice | Tensor | NDArray[Any]) -> Examples:
        self.taken[rows if isinstance(rows, slice) else np.asarray(rows, np.int64)] = True
        return self.whole[rows]


def export_examples(jobs: Sequence[Job], folder: Path, progress: Progress) -> Path | None:
    """Writes or extends the export of the jobs' data in `folder`. It returns None if none is needed."""
    settings = jobs[0].settings
    if settings.data not in IMAGE_NAMES:
        raise BenchError(
            f"Only the built-in image data can be exported ({', '.join(IMAGE_SETS)}), and {jobs[0].suite} "
            f"uses '{settings.data}'. Copy that data set's own files to the other machine."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"Cannot create the folder {folder}: {error.strerror}.") from error
    if settings.data not in IMAGE_SETS:
        progress.say(f"'{settings.data}' is installed with scikit-learn, so it needs no export.")
        return None

    source = load_source(settings)
    path = export_path(folder, settings.data)
    export = _needed(source, jobs)
    if earlier := _earlier_export(path, source, progress):
        export = _merged(earlier, export)
    counts = {name: len(part.images) for name, part in export.parts.items()}
    progress.say(f"Compressing {counts['train']} training and {counts['test']} test images")
    write_export(path, export)
    progress.say(
        f"It takes {path.stat().st_size / 1e6:.1f} MB, and serves {'; '.join(export.header.made_for)}."
    )
    return path


def _needed(source: Source, jobs: Sequence[Job]) -> Export:
    assert source.test is not None, "Every built-in image data set has a test split."
    train = _watch(source.train)
    test = _watch(source.test)
    for job in jobs:
        make_split(replace(source, train=train, test=test), job.settings, job.seed)
    parts = {"train": _taken(train), "test": _taken(test)}
    header = Header(
        data=jobs[0].settings.data,
        hash=source.hash,
        class_names=source.class_names,
        image_shape=parts["train"].images.shape[1:],
        made_for=list(dict.fromkeys(map(_describe, jobs))),
    )
    return Export(header, parts)


def _watch(examples: Examples) -> _WatchedExamples:
    size = len(examples)
    return _WatchedExamples(torch.empty(size, 0), examples.labels, whole=examples, taken=np.zeros(size, bool))


def _taken(watched: _WatchedExamples) -> ExportedPart:
    images = watched.whole[np.flatnonzero(watched.taken)].inputs
    return ExportedPart(watched.labels.numpy(), watched.taken, images.numpy())


def _describe(job: Job) -> str:
    words = [job.suite, f"profile {job.profile}", f"seed {job.seed}"]
    for key, value in job.overrides.items():
        if key in Settings.model_fields and key not in TUNABLE:
            words.append(f"{key}={json.dumps(value)}")
    return ", ".join(words)


def _earlier_export(path: Path, source: Source, progress: Progress) -> Export | None:
    if not path.exists():
        return None
    try:
        earlier = read_export(path)
    except DamagedExportError:
        progress.warn(f"The export {path} is damaged, and is replaced.")
        return None
    if earlier.header.hash != source.hash:
        raise BenchError(f"{path} was exported from other data than this machine has. Choose another folder.")
    return earlier


def _merged(earlier: Export, new: Export) -> Export:
    parts = {}
    for name, part in new.parts.items():
        held = part.held | earlier.parts[name].held
        images = np.empty((held.sum(), *new.header.image_shape), np.uint8)
        for each in (earlier.parts[name], part):
            images[each.held[held]] = each.images
        parts[name] = ExportedPart(part.labels, held, images)
    made_for = list(dict.fromkeys(earlier.header.made_for + new.header.made_for))
    return Export(new.header.model_copy(update={"made_for": made_for}), parts)
