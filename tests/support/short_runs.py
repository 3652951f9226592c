"""Three rounds on the digits, in this process."""

import textwrap
from pathlib import Path

import pytest

from bench.plugins.versions import begin_command
from bench.runs import launch as launching
from bench.runs.plan import plan
from bench.runs.run import Run

SETTINGS = {"rounds": 3, "clients": 2, "batch_size": 64, "train_steps": 1, "test_size": 60, "shard_size": 30}
SETTINGS |= {"track_every": 2, "track_attack": "fgsm"}
OPTIONS = ["run", "--profile", "small", *(f"--set={key}={value}" for key, value in SETTINGS.items())]
COMMAND = [*OPTIONS, "--suite", "digits-lt", "--method", "fedavg", "--attack", "fgsm"]


def with_options(command, *options):
    """The command, less any `--set` of a key that `options` give anew."""
    keys = tuple(f"--set={option.partition('=')[0]}=" for option in options)
    return [*(word for word in command if not word.startswith(keys)), *options]


def launch(method="fedavg", attacks=("fgsm",), plugins=(), runs="runs", tensorboard=False, **overrides):
    outcome = launching.launch(
        suite="digits-lt",
        profile="small",
        methods=[method],
        attacks=attacks,
        plugins=plugins,
        overrides=SETTINGS | overrides,
        runs=Path(runs),
        tensorboard=tensorboard,
    )
    outcome.raise_failures()
    [record] = outcome.records
    return record


def make_run(method="fedavg", attacks=("fgsm",), plugins=(), **overrides):
    begin_command()
    options = {"attacks": attacks, "plugins": plugins, "overrides": SETTINGS | overrides}
    return Run(*plan("digits-lt", "small", methods=[method], **options), Path("runs"))


def train_until(run, last_round, on_round=lambda entry: None):
    def stop(entry):
        on_round(entry)
        if entry.round == last_round:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.train(stop)


def write(name, source):
    Path(name).write_text(textwrap.dedent(source))
    return Path(name)


def only(pattern):
    [path] = Path("runs").rglob(pattern)
    return path
