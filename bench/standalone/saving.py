"""Keeping adversarial examples, and drawing them and accuracy against ε."""

import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from bench._util.files import atomic, slug
from bench.evaluation.judge import Judge
from bench.loading.pixels import LazyExamples
from bench.records.record import Evaluation
from bench.report.words import radius_text
from bench.standalone.result import Result

_SHEET_COLUMNS = 8


class Adversarials:
    """Receives the inputs that each attack was judged on, and keeps them on disk."""

    def __init__(self, examples: LazyExamples) -> None:
        self.examples = examples
        self._files: dict[str, IO[bytes]] = {}
        self._row_bytes = 4 * int(np.prod(examples.pixels.shape))

    def __call__(self, attack: str, rows: slice, x: Tensor) -> None:
        if attack not in self._files:
            self._files[attack] = tempfile.TemporaryFile()  # noqa: SIM115  Until `close`.
        self._files[attack].seek(rows.start * self._row_bytes)
        self._files[attack].write(x.float().cpu().contiguous().numpy().tobytes())

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def of(self, attack: str, start: int, count: int) -> Tensor:
        self._files[attack].seek(start * self._row_bytes)
        values = bytearray(self._files[attack].read(count * self._row_bytes))
        return torch.frombuffer(values, dtype=torch.float32).view(count, *self.examples.pixels.shape)

    def worst(self, evaluation: Evaluation, start: int, count: int) -> Tensor:
        """The first attack's input that breaks each example. One that is wrong when clean stays clean."""
        rows, names = slice(start, start + count), list(self._files)
        x = self.of(names[-1], start, count)
        for name in reversed(names[:-1]):
            broken = torch.from_numpy(~evaluation.attacks[name].right[rows])
            x[broken] = self.of(name, start, count)[broken]
        wrong, clean = torch.from_numpy(~evaluation.clean[rows]), self.examples[rows].inputs
        x[wrong] = (clean / 255 if clean.dtype == torch.uint8 else clean)[wrong]
        return x

    def save(self, path: Path, evaluation: Evaluation, index: list[int]) -> None:
        """An .npz file that is itself data for `bench eval`."""
        pixels, n = self.examples.pixels, len(self.examples)

        def parts(attack: str | None) -> Iterator[Tensor]:
            for rows in pixels.chunks(np.arange(n)):
                span = int(rows[0]), len(rows)
                yield pixels.as_given(self.of(attack, *span) if attack else self.worst(evaluation, *span))

        small: dict[str, Any] = {
            "y": evaluation.labels,
            "output_names": np.array(evaluation.class_names),
            "index": np.array(index),
            "clean": evaluation.clean,
        }
        small["robust"] = evaluation.worst_case()
        small |= {f"right_{slug(name)}": evaluation.attacks[name].right for name in self._files}
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (n, *pixels.given)}
        with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for attack in (None, *self._files):
                with archive.open(
                    f"x_{slug(attack)}.npy" if attack else "x.npy", "w", force_zip64=True
                ) as file:
                    np.lib.format.write_array_header_1_0(file, header)
                    for part in parts(attack):
                        file.write(part.contiguous().numpy().tobytes())
            for name, values in small.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, values, allow_pickle=False)

    def draw(self, path: Path, evaluation: Evaluation, judge: Judge) -> None:
        """Clean and attacked images and their difference, with broken examples first, in turns by class."""
        standing = np.where(evaluation.clean, np.asarray(evaluation.worst_case(), dtype=int), 2)
        order = np.lexsort((evaluation.labels, standing))
        groups = standing[order] * len(evaluation.class_names) + evaluation.labels[order]
        turn = np.arange(len(order)) - np.searchsorted(groups, groups)
        rows = order[np.lexsort((turn, standing[order]))][:_SHEET_COLUMNS]

        clean = judge.model.batch(self.examples[rows])
        x = torch.cat([self.worst(evaluation, row, 1) for row in rows.tolist()]).to(clean.x)
        answers = [judge.logits(batch).argmax(1).tolist() for batch in (clean, type(clean)(x, clean.y))]
        change = x - clean.x
        change = 0.5 + 0.5 * change / change.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)

        figure = Figure(figsize=(0.4 + 1.4 * len(rows), 4.8), layout="constrained")
        grid = figure.subplots(3, len(rows), squeeze=False)
        for line, (title, images) in enumerate(
            (("clean", clean.x), ("attacked", x), ("change, scaled", change))
        ):
            grid[line, 0].set_ylabel(title)
            for column, axes in enumerate(grid[line]):
                axes.imshow(_picture(images[column]), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
                axes.set(xticks=[], yticks=[])
                if line < 2:
                    answer = answers[line][column]
                    wrong = answer != evaluation.labels[rows[column]]
                    text = f"{evaluation.class_names[answer]:.14}{' (wrong)' if wrong else ''}"
                    axes.set_title(text, fontsize=9, color="#b2182b" if wrong else "black", parse_math=False)
        _save(figure, path)


def plot_curve(path: Path, result: Result) -> None:
    figure = Figure(figsize=(4.8, 3.2), layout="constrained")
    axes, radii = figure.subplots(), list(result.curve)
    axes.plot(radii, [100 * accuracy for accuracy in result.curve.values()], marker="o", clip_on=False)
    axes.set(xlabel=f"ε ({result.norm})", ylabel="Worst-case accuracy (%)", ylim=(0, 100))
    axes.set_xticks(radii, [radius_text(eps) for eps in radii], rotation=45)
    axes.grid(alpha=0.3)
    _save(figure, path)


def _picture(image: Tensor) -> NDArray[np.float32]:
    image = image.detach().float().cpu().clamp(0, 1)
    return (image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)).numpy()


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=150)
