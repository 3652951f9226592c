"""`bench submit` and `bench verify`, and every record on the leaderboards."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.records import submission
from bench.records.record import load_record, record_paths
from bench.records.scores import headline
from bench.suites import suite as suites

ROOT = Path(__file__).parents[2]
ENTRIES = record_paths(ROOT / "leaderboards")
SUITE = """
data = "digits"
model = "mlp"
rounds = 3
batch_size = 16
train_size = 400
test_size = 60
train_steps = 1
eps = 0.05
attacks = ["fgsm", "pgd-10"]
"""


@pytest.mark.parametrize("path", ENTRIES, ids=lambda path: path.stem)
def test_every_entry_verifies_and_follows_its_suite(cli, path):
    # Found in a folder, an entry is not attacked again, which would take minutes for each.
    board = Path("leaderboards", path.parent.name)
    board.mkdir(parents=True)
    shutil.copy(path, board)
    done = cli("verify", "leaderboards")
    assert done.returncode == 0, done.stderr
    record = load_record(path)
    assert "It follows the protocol" in done.stdout and path.parent.name == record.suite
    assert submission.portable(record).model_dump() == record.model_dump()


def test_shipped_weights_are_small_and_belong_to_their_entries():
    files = [path for path in ROOT.glob("leaderboards/*/*/*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 30_000_000
    for folder in {path.parent for path in files}:
        assert sum(path.stat().st_size for path in folder.iterdir()) < 2_000_000, folder
        (weights,) = folder.glob("*.safetensors")
        entry = json.loads(folder.with_name(f"{folder.name}.json").read_bytes())
        assert hashlib.sha256(weights.read_bytes()).hexdigest() == entry["weights_hash"], folder


def test_aa_fast_is_within_a_tenth_of_a_point_of_autoattack_on_every_entry():
    compared = [
        record.scores for record in map(load_record, ENTRIES) if {"aa", "aa-fast"} <= record.scores.keys()
    ]
    assert len(compared) >= 8 and max(scores["aa-fast"] - scores["aa"] for scores in compared) < 0.00101


def test_entries_of_one_protocol_have_the_same_test_labels():
    labels = {}
    for record in map(load_record, ENTRIES):
        assert np.array_equal(
            labels.setdefault(record.protocol, record.evaluation.labels), record.evaluation.labels
        )


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A folder that stands in for bench/suites, with one quick suite, and a run of the example on it."""
    folder = tmp_path_factory.mktemp("shipped").resolve()
    (folder / "quick.toml").write_text(SUITE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suites, "_FOLDER", folder)
        bench.run(
            "quick",
            "my-defence",
            profile="small",
            plugins=ROOT / "examples/my_defence.py",
            runs=folder / "runs",
        )
    return folder


@pytest.fixture
def run(cli, shipped, monkeypatch):
    monkeypatch.setattr(suites, "_FOLDER", shipped)
    (folder,) = (shipped / "runs/quick").iterdir()
    return shutil.copytree(folder, Path("run"))


def record_path(run):
    (path,) = run.glob("record-*.json")
    return path


def test_submit_writes_a_credited_record_without_local_paths(cli, run):
    done = cli(
        "submit",
        run,
        "--author",
        "A lab",
        "--paper",
        "https://example.org/p",
        "--code",
        "https://example.org/c",
    )
    entry = Path(done.stdout.strip())
    assert entry == Path("leaderboards/quick/my-defence-small-seed0.json"), done.stderr
    record = load_record(entry)
    assert tuple(record.credit.model_dump().values()) == (
        "A lab",
        "https://example.org/p",
        "https://example.org/c",
    )
    assert str(ROOT) in record_path(run).read_text() and str(ROOT) not in entry.read_text()
    assert "my_defence.py" in record.command and record.scores == load_record(record_path(run)).scores

    assert "not checked" in cli("verify", "leaderboards").stdout
    done = cli("verify", entry, "--checkpoint", run, "--seed", 1)
    assert done.returncode == 0 and "pgd-10 gives" in done.stdout, done.stderr
    assert "https://" in cli("submit", run, "--paper", "javascript:alert(1)").stderr


def test_a_refused_run_keeps_no_other_from_being_submitted(cli, run):
    done = cli("submit", "nowhere", run)
    assert done.returncode == 1 and "nowhere" in done.stderr
    assert len(record_paths(Path("leaderboards"))) == 1


def test_submit_never_overwrites_another_entry_unasked(cli, run):
    entry = Path(cli("submit", run, "--author", "First").stdout.strip())
    assert cli("submit", run, "--author", "First").returncode == 0
    assert "--replace" in cli("submit", run, "--author", "Second").stderr
    assert load_record(entry).credit.author == "First"
    assert cli("submit", run, "--author", "Second", "--replace").returncode == 0
    assert load_record(entry).credit.author == "Second"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"lr": 0.02, "adversarial_share": 0.25, "track_every": 2}}, None),
        ({"profile": "smoke"}, "smoke"),
        ({"overrides": {"split": "validation"}}, "validation"),
        ({"overrides": {"attack_eps": 0.049}}, "attack_eps is 0.049"),
        ({"overrides": {"rounds": 1}}, "rounds is 1, and the suite prescribes 3"),
        ({"attacks": ["fgsm"]}, "lacks pgd-10"),
    ],
)
def test_only_tuning_may_differ_from_the_suite(cli, run, options, message):
    bench.run("quick", "fat", **{"profile": "small", **options})
    done = cli("submit", *Path("runs/quick").iterdir())
    if message is None:
        assert load_record(Path(done.stdout.strip())).overrides["fat.adversarial_share"] == 0.25
        assert cli("verify", "leaderboards").returncode == 0
    else:
        assert done.returncode == 1 and message in done.stderr and not Path("leaderboards").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda r: r["scores"].update(worst_case=r["scores"]["worst_case"] + 1e-4), "its worst_case is"),
        (lambda r: r["scores"].update(aa=0.5), "its aa is 0.5"),
        (lambda r: r["scores"].pop("natural"), "its natural is missing"),
        (lambda r: r["settings"].update(eps=0.1), "suite prescribes 0.05"),
        (lambda r: r["settings"].update(lr=0.5), "not among its overrides"),
        (lambda r: r["history"].pop(), "history"),
        (lambda r: r["evaluation"]["train_counts"].append(1), "damaged"),
    ],
)
def test_an_edited_entry_fails(cli, run, edit, message):
    entry = Path(cli("submit", run).stdout.strip())
    edit(values := json.loads(entry.read_text()))
    entry.write_text(json.dumps(values))
    done = cli("verify", entry)
    assert done.returncode == 1 and message in done.stderr


@pytest.mark.parametrize("forgery", ["clean", "all robust", "one robust", "one broken"])
def test_verdicts_that_the_checkpoint_contradicts_fail(cli, run, forgery):
    record = load_record(record_path(run))
    clean, right = record.evaluation.clean, record.evaluation.attacks["pgd-10"].right
    if forgery == "clean":
        clean[np.flatnonzero(~clean)[0]] = True
    elif forgery == "all robust":
        right[:] = clean
    else:
        right[np.flatnonzero(clean & (right == (forgery == "one broken")))[0]] ^= True
    record.model_copy(update={"scores": headline(record.evaluation)}).save(Path("forged.json"))
    assert cli("verify", "forged.json").returncode == 0
    done = cli("verify", "forged.json", "--checkpoint", run / "checkpoint/model.safetensors")
    assert done.returncode == 1 and "the checkpoint contradicts" in done.stderr


def test_other_weights_fail_the_hash(cli, run):
    weights = run / "checkpoint/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\0")
    assert "other weights" in cli("verify", run).stderr


def test_a_removed_flag_fails(cli, run):
    (record,) = bench.run(
        "quick", "fedavg", profile="small", overrides={"rho": 100, "head_size": 100, "rounds": 1}
    )
    assert "class-collapse" in [flag.name for flag in record.evaluation.flags]
    (folder,) = Path("runs/quick").iterdir()
    assert cli("verify", folder).returncode == 0
    record.evaluation.flags.clear()
    record.save(record_path(folder))
    assert "class-collapse, which the record lacks" in cli("verify", folder).stderr
