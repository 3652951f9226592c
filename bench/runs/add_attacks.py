"""Adding attacks to a record, from its weights alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from filelock import Timeout

from bench._util.files import cache_folder
from bench._util.hashing import digest
from bench._util.progress import Progress
from bench.core.attack import AnyAttack
from bench.errors import BenchError
from bench.evaluation.evaluator import Evaluator, outstanding
from bench.plugins.registry import Plugin, Registry
from bench.plugins.versions import begin_command
from bench.records.record import Evaluation, Flag, Record, load_record
from bench.records.scores import headline
from bench.records.submission import inconsistencies, missing_attacks, portable, without_folders
from bench.records.weights import download_weights, find_weights, is_run, weights_beside
from bench.runs.replay import environment_after, recorded_evaluator
from bench.runs.store import Store


def add_attacks(
    path: Path, names: Sequence[str], plugins: Sequence[Plugin], checkpoint: Path | None, progress: Progress
) -> Record:
    """Runs the named attacks, or else those of the suite that the record lacks, and saves the record again."""
    begin_command()
    if path.is_dir():
        raise BenchError(f"{path} is a folder. Name one record, such as leaderboards/SUITE/ENTRY.json.")
    record = load_record(path)
    store = _store_for(path, record, progress)
    with _locked(store, record, progress):
        record = load_record(path)  # Whoever held the lock may have added to it.
        if problems := inconsistencies(record):
            raise BenchError(f"{path} contradicts itself: {'; '.join(problems)}.")
        attacks = _new_attacks(record, names or missing_attacks(record), Registry(plugins), progress)
        if not attacks:
            progress.say(f"There is nothing to add to {path}.")
            return record

        weights = _locate_weights(record, path, checkpoint, progress)
        shards = store.shards(record.protocol, record.weights_hash)
        progress.say(
            f"Running {', '.join(attacks)} on the {len(record.evaluation.labels)} examples of {path}"
        )
        evaluation = _evaluate(record, weights, plugins, attacks, shards, progress)
        updated = _with_evaluation(record, evaluation, plugins)
        if not is_run(path.parent):
            updated = portable(updated)

        if load_record(path).model_dump() != record.model_dump():
            raise BenchError(f"{path} was changed while it was attacked. Run the same command again.")
        updated.save(path)
        store.prune_shards(updated)
        return updated


def _store_for(path: Path, record: Record, progress: Progress) -> Store:
    """A run's record shares its lock and shards with `bench run`. An entry's are kept out of the leaderboard."""
    if is_run(path.parent):
        return Store(path.parent, progress.warn, wait=False)
    key = digest(record.weights_hash, record.seed, record.data.split_hash)
    return Store(cache_folder() / "attacks" / key, progress.warn, wait=False)


@contextmanager
def _locked(store: Store, record: Record, progress: Progress) -> Iterator[None]:
    lock = store.record_lock(record.protocol)
    try:
        lock.acquire()
    except Timeout:
        progress.say("Another command is attacking this record. This one starts when that has finished.")
        lock.acquire(timeout=-1)
    except OSError as error:
        raise BenchError(f"Cannot write to {store.folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def _new_attacks(
    record: Record, names: Sequence[str], registry: Registry, progress: Progress
) -> dict[str, AnyAttack]:
    """Verdicts on record are never replaced, not even by a newer version of their attack."""
    evaluation = record.evaluation
    attacks = {}
    for name in names:
        attack = registry.attack(name, record.settings.attack_fields)
        if name not in evaluation.attacks and name not in evaluation.paired:
            attack.check(record.settings)
            attack.check_data(record.settings, evaluation.class_names)
            attacks[name] = attack
        elif outstanding({name: attack}, evaluation):
            progress.warn(
                f"The record has {name} from another version of its code, and keeps those verdicts."
            )
    return attacks


def _locate_weights(record: Record, path: Path, checkpoint: Path | None, progress: Progress) -> Path:
    if place := checkpoint or weights_beside(path):
        return find_weights(record, place)
    if record.weights_url is None:
        raise BenchError(
            f"{path} has no weights beside it, and no URL for them. Pass its run's folder as --checkpoint."
        )
    progress.say(f"Using the weights at {record.weights_url}")
    return download_weights(record)


def _evaluate(
    record: Record,
    weights: Path,
    plugins: Sequence[Plugin],
    attacks: Mapping[str, AnyAttack],
    shards: Path,
    progress: Progress,
) -> Evaluation:
    known = record.evaluation
    with recorded_evaluator(record, weights, plugins, shards, progress) as evaluator:
        evaluation = evaluator.evaluate(attacks, known.train_counts, known)
        evaluation.flags += _flags_from_elsewhere(evaluator, known, evaluation)
    return evaluation


def _flags_from_elsewhere(evaluator: Evaluator, before: Evaluation, after: Evaluation) -> list[Flag]:
    """A new attack may settle a flag. One that this machine would not have raised anyway must stay."""
    raised = {flag.name for flag in after.flags}
    gone = [flag for flag in before.flags if flag.name not in raised]
    if not gone:
        return []
    unchanged = evaluator.evaluate({}, before.train_counts, before)
    settled = {flag.name for flag in unchanged.flags}
    return [flag for flag in gone if flag.name not in settled]


def _with_evaluation(record: Record, evaluation: Evaluation, plugins: Sequence[Plugin]) -> Record:
    ran = [*evaluation.attacks, *evaluation.paired]
    earlier = {*record.evaluation.attacks, *record.evaluation.paired}
    changes = {
        "evaluation": evaluation,
        "scores": headline(evaluation),
        "command": _command(record, ran, plugins),
        "environment": environment_after(record, [name for name in ran if name not in earlier]),
    }
    return record.model_copy(update=changes)


def _command(record: Record, ran: list[str], plugins: Sequence[Plugin]) -> list[str]:
    """The `bench run` command that gives the whole record."""
    command = [
        word for previous, word in pairwise(["", *record.command]) if "--attack" not in (previous, word)
    ]
    if set(ran) != set(record.settings.attacks):
        for name in ran:
            command += ["--attack", name]
    for plugin in plugins:
        if isinstance(plugin, Path) and not {str(plugin), without_folders(str(plugin))} & set(command):
            command += ["--plugin", str(plugin)]
    return command
