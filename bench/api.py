"""The Python API: evaluate a model, train and attack defences, and report. docs/api.md has examples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bench.errors import BenchError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from torch import Tensor, nn
    from torch.utils.data import DataLoader, Dataset

    from bench.core.attack import AnyAttack
    from bench.core.defence import Defence
    from bench.plugins.registry import Plugin
    from bench.records.record import Record
    from bench.standalone.result import Result


def evaluate(
    model: "nn.Module",
    x: "Tensor | NDArray[Any] | Sequence[str] | Sequence[tuple[str, str]] | Dataset[Any] | DataLoader[Any]",
    y: "Tensor | ArrayLike | None" = None,
    *,
    eps: float | str,
    norm: Literal["linf", "l2"] = "linf",
    attacks: "Sequence[str | type[AnyAttack]]" = (),
    limit: int | None = None,
    class_names: Sequence[str] | str | Path | None = None,
    sweep: Sequence[float | str] = (),
    save: str | Path | None = None,
    sheet: str | Path | None = None,
    plot: str | Path | None = None,
    tokenizer: Any = None,
    max_length: int | None = None,
    eps_unit: Literal["absolute", "rms"] = "absolute",
    plugins: Sequence[str | Path] = (),
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> "Result":
    """Attacks and audits a classifier, on its own device, and leaves it as it was.

    `x` holds images as the model takes them, in [0, 1] or as uint8, or texts if there is a `tokenizer`.
    `y` holds the indices of the model's outputs, or names from `class_names`. Without `y`, `x` is a
    Dataset or a DataLoader. The other arguments are the options of `bench eval`. Bad input raises BenchError.
    """
    from bench._util.progress import Progress
    from bench.standalone import front
    from bench.standalone.inputs import inputs_in_memory
    from bench.standalone.networks import Network
    from bench.standalone.options import Options, class_list

    attack_names, attack_classes = _names_and_classes(attacks)
    options = Options(
        eps=eps,
        norm=norm,
        eps_unit=eps_unit,
        max_length=max_length,
        attacks=attack_names,
        overrides=overrides,
        plugins=[*_paths(plugins), *attack_classes],
        limit=limit,
        classes=class_list(class_names),
        sweep=_several(sweep),
        save=save,
        sheet=sheet,
        plot=plot,
        seed=seed,
    )
    inputs = inputs_in_memory(x, y, texts=tokenizer is not None)
    return front.evaluate(Network(model, tokenizer, in_memory=True), inputs, options, Progress(verbose))


def run(
    suite: str | Path | None = None,
    methods: "Sequence[str | type[Defence]]" = (),
    *,
    table: str | None = None,
    profile: Literal["smoke", "small", "paper"] | None = None,
    attacks: "Sequence[str | type[AnyAttack]]" = (),
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
    runs: str | Path = "runs",
    workers: int = 1,
    cluster: str | None = None,
    tensorboard: bool = False,
    verbose: bool = True,
) -> "list[Record]":
    """Trains and attacks as `bench run` does, and returns a record for each seed and method.

    Finished work is not repeated, and a run that was stopped goes on.

    Args:
        suite: A suite's name, or a TOML file. With `table`, it selects cells.
        methods: Names, or `Defence` classes. The default is the suite's.
        table: A paper's table, all of whose cells are run.
        profile: The default is `paper` with a GPU, and otherwise `small`.
        attacks: Names, or `Attack` classes. The default is the suite's.
        seeds: The default is the suite's.
        overrides: Settings, and fields of methods and attacks, with the keys of `--set`.
        plugins: Files that define defences or attacks.
        runs: The folder for checkpoints and records.
        workers: Processes on this machine. With more than one, a script needs a `__main__` guard.
        cluster: The address of a running Dask scheduler.
        tensorboard: Whether to write training curves into each run's folder.
        verbose: Whether to show the plan and progress, on standard error.

    Raises:
        BenchError: For bad input, or once the others have finished, for a run that failed.
    """
    from bench._util.progress import Progress
    from bench.runs.launch import launch

    method_names, defence_classes = _names_and_classes(methods)
    attack_names, attack_classes = _names_and_classes(attacks)
    outcome = launch(
        suite=None if suite is None else str(suite),
        table=table,
        profile=profile,
        methods=method_names,
        attacks=attack_names,
        seeds=_several(seeds),
        overrides=overrides,
        plugins=[*_paths(plugins), *defence_classes, *attack_classes],
        runs=Path(runs),
        workers=workers,
        cluster=cluster,
        tensorboard=tensorboard,
        progress=Progress(verbose),
    )
    outcome.raise_failures()
    return outcome.records


def add_attacks(
    entry: str | Path,
    attacks: "Sequence[str | type[AnyAttack]]" = (),
    *,
    plugins: Sequence[str | Path] = (),
    checkpoint: str | Path | None = None,
    verbose: bool = True,
) -> "Record":
    """Attacks an entry from its weights as `bench attack` does, saves it, and returns its new record.

    A call that was stopped goes on from its last shard.

    Args:
        entry: A record's file.
        attacks: Names, or `Attack` classes. The default is those of the suite that the entry lacks.
        plugins: Files that define attacks, or a defence that adapts the model.
        checkpoint: Where the weights are, if they are neither beside the entry nor at its URL.
        verbose: Whether to show progress, on standard error.
    """
    from bench._util.progress import Progress
    from bench.runs import add_attacks as adding

    names, classes = _names_and_classes(attacks)
    weights = None if checkpoint is None else Path(checkpoint)
    return adding.add_attacks(Path(entry), names, [*_paths(plugins), *classes], weights, Progress(verbose))


def export(
    suite: str | Path,
    out: str | Path,
    *,
    profile: str = "paper",
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> Path | None:
    """Writes the examples that these runs need to the folder `out`, as `bench export` does.

    With BENCH_DATA set to that folder, they run as on the whole data set.

    Args:
        suite: A suite's name, or a TOML file.
        out: The folder.
        profile: The profile of the runs.
        seeds: Their seeds. The default is the suite's.
        overrides: Their settings, with the keys of `--set`.
        verbose: Whether to show progress, on standard error.

    Returns:
        The file that it wrote, or None for data that is installed with the package.
    """
    from bench._util.progress import Progress
    from bench.runs.export import export_examples
    from bench.runs.plan import plan

    jobs = plan(str(suite), profile, seeds=_several(seeds), overrides=overrides)
    return export_examples(jobs, Path(out), Progress(verbose))


def results(records: "str | Path | Sequence[Record]" = "runs") -> list[dict[str, Any]]:
    """The rows of `bench report --format json`, for a folder of runs or for what `run` returned."""
    import json

    from bench.report import rendering as report

    if isinstance(records, str | Path):
        rows: list[dict[str, Any]] = json.loads(report.render(Path(records), format="json"))
        return rows
    return report.rows(list(records))


def render(
    runs: str | Path = "runs",
    *,
    suite: str | None = None,
    table: str | None = None,
    profile: str | None = None,
    format: Literal["terminal", "markdown", "latex", "csv", "json", "html"] = "terminal",
    out: str | Path | None = None,
    shipped: bool = True,
    baseline: str | None = None,
) -> str:
    """What `bench report` prints. With `out`, it writes the tables, figures or site to that folder.

    With `baseline`, a method or a row's label, it gives each row less that one, with intervals and p-values.
    """
    from bench.report import rendering as report

    if not isinstance(runs, str | Path):
        raise BenchError("render takes the folder of the runs. For the rows of records, call bench.results.")
    folder = None if out is None else Path(out)
    return report.render(
        Path(runs),
        suite=suite,
        table=table,
        profile=profile,
        format=format,
        out=folder,
        shipped=shipped,
        baseline=baseline,
    )


def _several(values: Any) -> list[Any]:
    """One name must not be read as a sequence of letters."""
    return [values] if isinstance(values, str | Path | type | int | float) else list(values)


def _paths(plugins: Sequence[str | Path]) -> "list[Plugin]":
    return [Path(each) for each in _several(plugins)]


def _names_and_classes(given: Sequence[Any]) -> tuple[list[str], list[type]]:
    names, classes = [], []
    for each in _several(given):
        if not isinstance(each, str):
            if not isinstance(each, type) or "name" not in vars(each):
                raise BenchError(
                    f'{each!r} must be a name, or a class with its own name = "...". '
                    "Set its fields in overrides."
                )
            classes.append(each)
        names.append(each if isinstance(each, str) else vars(each)["name"])
    return names, classes
