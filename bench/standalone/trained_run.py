"""A finished run as the model of an evaluation."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bench.core.examples import Examples
from bench.data.split import Split
from bench.errors import BenchError
from bench.loading.pixels import LazyExamples, Pixels, pixels_in_memory
from bench.records.record import Record, load_record
from bench.records.submission import records_of
from bench.runs.replay import recorded_model, recorded_split
from bench.standalone.assessment import Subject
from bench.standalone.inputs import Inputs
from bench.standalone.networks import Network
from bench.standalone.options import Options


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    record: Record

    def check(self, options: Options) -> None:
        settings = self.record.settings
        if options.weights or options.classes:
            raise BenchError("A run brings its own weights and classes. Leave out --weights and --classes.")
        if options.max_length not in (None, settings.max_length):
            raise BenchError(f"The run's model reads {settings.max_length} tokens. Leave out --max-length.")
        same_threat = options.norm in (None, settings.norm) and options.eps_unit in (None, settings.eps_unit)
        if options.eps is None and not same_threat:
            raise BenchError("The run's ε is for its own norm and unit. Give --eps as well.")

    def has_data(self, data: str) -> bool:
        own = (self.record.settings.data, self.record.settings.test_data)
        return any(name and Path(data).resolve() == Path(name).resolve() for name in own)

    def own_subject(self, options: Options) -> Subject:
        """The run's own test examples, which are never among its training examples."""
        split = recorded_split(self.record, options.limit)
        model = recorded_model(self.record, self.folder, split, options.plugins)
        examples = split.test
        rows = np.arange(len(examples))
        if examples.texts is None:
            pixels = pixels_in_memory("the test split", examples.inputs, "chw")
            examples = LazyExamples(torch.empty(len(rows), 0), examples.labels, pixels=pixels, rows=rows)
        origin = f"{self.record.settings.data} ({self.record.settings.split})"
        assert split.test_rows is not None
        given_rows = split.test_rows.tolist()
        return Subject(model, examples, split.class_names, given_rows, origin, "as in the run", self.record)

    def network(self, inputs: Inputs, options: Options) -> Network:
        like = Examples.from_texts([], [])
        if isinstance(inputs.x, Pixels):
            like = Examples(inputs.x[np.arange(1)], torch.zeros(1))
        class_names = self.record.evaluation.class_names
        split = Split(like, [], like, class_names, self.record.data)
        model = recorded_model(self.record, self.folder, split, options.plugins)
        return Network(model, names=class_names, record=self.record)


def find_run(model: str) -> TrainedRun | None:
    """The run that `model` names by its folder or its record."""
    path = Path(model)
    if not ((path.is_file() and path.suffix == ".json") or (path / "checkpoint").is_dir()):
        return None
    # Under several protocols, prefer the record that departs least from its suite.
    record = min(map(load_record, records_of(path)), key=lambda each: len(each.overrides))
    return TrainedRun(path if path.is_dir() else path.parent, record)
