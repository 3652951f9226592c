"""Records with chosen verdicts, for testing and timing reports without training anything."""

import numpy as np

from bench._util.hashing import derive_seed, digest
from bench.records.record import Data, Evaluation, Record, Round, Verdicts
from bench.records.scores import headline
from bench.settings import Settings
from bench.suites.suite import load_suite

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
COUNTS = [5000, 3237, 2096, 1357, 878, 568, 368, 238, 154, 100]


def first(k, n=100):
    """Right on the first `k` of `n` examples."""
    return np.arange(n) < k


def make_record(
    method="fat",
    *,
    suite="cifar10-lt",
    profile="small",
    seed=0,
    clean=None,
    robust=40,
    attacks=None,
    overrides=None,
    paired=None,
    flags=(),
    class_names=CLASSES,
    labels=None,
    **fields,
):
    """By default, example i has class i % 10, and each attack leaves `robust`. `attacks` maps names to verdicts."""
    overrides, loaded = overrides or {}, load_suite(suite, profile)
    changed = {key: value for key, value in overrides.items() if key in Settings.model_fields}
    own = {key.rpartition(".")[2]: value for key, value in overrides.items() if key not in changed}
    settings = loaded.settings(method, changed)
    clean = first(80) if clean is None else clean
    if attacks is None:
        attacks = {name: first(robust, len(clean)) for name in settings.attacks if name != "advglue"}
    evaluation = Evaluation(
        class_names=class_names,
        train_counts=COUNTS,
        labels=np.arange(len(clean)) % 10 if labels is None else labels,
        clean=clean,
        attacks={k: v if isinstance(v, Verdicts) else Verdicts(right=v) for k, v in attacks.items()},
        paired=paired or {},
        flags=list(flags),
    )
    rng = np.random.default_rng(derive_seed(method, seed))
    mix = np.array([rng.multinomial(n, rng.dirichlet([0.5] * 5)) for n in COUNTS]).T
    history = [
        Round(round=i, loss=2.3 / i**0.3, seconds=2, bytes_sent=10**6) for i in range(1, settings.rounds + 1)
    ]
    for each in history[4::5]:
        each.natural, each.robust = 0.8 * each.round / len(history), 0.4 * each.round / len(history)
    values = {
        "suite": suite,
        "profile": profile,
        "method": method,
        "seed": seed,
        "settings": settings,
        "hyperparameters": loaded.hyperparameters(method) | own,
        "overrides": overrides,
        "command": ["bench", "run", "--suite", suite, "--method", method, "--seed", str(seed)],
        "code_hash": "c0de" * 4,
        "weights_hash": digest(method, seed, overrides),
        "data": Data(hash="da7a" * 4, size=60_000, split_hash="0", client_counts=mix.tolist()),
        "model": {"parameters": 1000},
        "environment": {"device": "CPU"},
        "created": "2026-01-01T00:00:00+00:00",
        "history": history,
        "scores": headline(evaluation),
        "evaluation": evaluation,
    }
    return Record(**values | fields)


def save(folder, *records):
    for record in records:
        path = folder / record.suite / f"{digest(record.model_dump_json())}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(record.model_dump_json(indent=1), encoding="utf-8")
    return folder
