"""Weights that come with an entry: storing them, finding them, and attacking the entry from them."""

import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from text_models import save_base, write_reviews

import bench
from bench.evaluation import evaluator
from bench.evaluation.judge import Judge
from bench.records import submission
from bench.records.record import Flag, load_record, record_paths
from bench.records.scores import headline
from bench.runs import replay
from bench.suites import suite as suites

SUITE = """
data = "digits"
model = "mlp"
rounds = 3
batch_size = 16
train_size = 400
test_size = 60
shard_size = 20
train_steps = 1
eps = 0.05
attacks = ["fgsm", "pgd-10"]
"""
NOISE = """
import torch
import bench

class Noise(bench.Attack):
    name = "noise"

    def propose(self, target, batch):
        return batch.x + torch.randn_like(batch.x).sign()
"""
ENTRY = Path("leaderboards/quick/fat-small-seed0.json")
STORED = Path("leaderboards/quick/fat-small-seed0/model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A stand-in for bench/suites, with a run that has one of its suite's two attacks."""
    folder = tmp_path_factory.mktemp("trained").resolve()
    (folder / "quick.toml").write_text(SUITE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suites, "_FOLDER", folder)
        bench.run("quick", "fat", profile="small", attacks=["fgsm"], runs=folder / "runs", verbose=False)
    return folder


@pytest.fixture
def run(cli, scratch, trained, monkeypatch, tmp_path):
    monkeypatch.setattr(suites, "_FOLDER", trained)
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    shutil.copytree(trained / "runs", "runs")
    (folder,) = Path("runs/quick").iterdir()
    return folder


@pytest.fixture
def entry(cli, run):
    done = cli("submit", run, "--incomplete", "--author", "A lab")
    assert done.stdout == f"{ENTRY}\n", done.stderr
    return ENTRY


@pytest.fixture
def too_large(monkeypatch):
    monkeypatch.setattr(submission, "MAX_STORED_BYTES", 1000)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address under which the folder `site` is served."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site").mkdir()
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def run_record(run):
    (path,) = run.glob("record-*.json")
    return path


def untimed(record):
    values = record.evaluation.model_dump()
    for verdicts in values["attacks"].values():
        del verdicts["seconds"]
    return values


def rewrite(path, record):
    record.model_copy(update={"scores": headline(record.evaluation)}).save(path)


def test_small_weights_are_stored_beside_the_entry(run, entry):
    assert list(STORED.parent.iterdir()) == [STORED]
    assert STORED.read_bytes() == (run / "checkpoint/model.safetensors").read_bytes()


@pytest.mark.parametrize("given", ["", "checkpoint", "best"])
def test_weights_are_found_by_their_hash_among_the_last_and_the_best(cli, run, given):
    weights = (run / "checkpoint/model.safetensors").read_bytes()
    shutil.copytree(run / "checkpoint", run / "best", dirs_exist_ok=True)
    (run / "checkpoint/model.safetensors").write_bytes(b"another round")
    assert cli("submit", run_record(run), "--incomplete").returncode == 0
    assert STORED.read_bytes() == weights
    done = cli("verify", ENTRY, "--checkpoint", run / given)
    assert done.stdout.startswith(f"{ENTRY}: verified"), done.stderr


@pytest.mark.parametrize(
    ("fault", "cause"), [("large", "takes 0."), ("gone", "no checkpoint"), ("other", "hash")]
)
def test_a_run_without_storable_weights_still_enters_with_a_warning(cli, run, request, fault, cause):
    if fault == "large":
        request.getfixturevalue("too_large")
    for weights in run.glob("*/model.safetensors"):
        if fault == "gone":
            shutil.rmtree(weights.parent)
        if fault == "other":
            weights.write_bytes(b"other")
    done = cli("submit", run, "--incomplete")
    assert (done.returncode, done.stdout) == (0, f"{ENTRY}\n")
    assert cause in done.stderr and "--weights-url" in done.stderr
    assert not STORED.parent.exists()
    assert "It has no weights" in cli("verify", "leaderboards").stdout
    assert "--checkpoint" in cli("attack", ENTRY).stderr


def test_an_entry_of_the_best_checkpoint_stores_it_and_may_not_change_how_it_is_chosen(cli, monkeypatch):
    tracking = 'checkpoint = "best"\ntrack_every = 1\ntrack_size = 40\ntrack_attack = "fgsm"\n'
    Path("quick.toml").write_text(SUITE + tracking)
    monkeypatch.setattr(suites, "_FOLDER", Path.cwd())
    (record,) = bench.run("quick", "fat", profile="small", attacks=["fgsm"])
    (run,) = Path("runs/quick").iterdir()
    assert cli("submit", run, "--incomplete").returncode == 0
    assert STORED.read_bytes() == (run / "best/model.safetensors").read_bytes()
    added = bench.add_attacks(ENTRY)
    assert added.model_dump()["checkpoints"] == record.model_dump()["checkpoints"] != {}

    bench.run("quick", "fat", profile="small", overrides={"track_size": 400}, runs="more")
    assert "track_size is 400" in cli("submit", *Path("more/quick").iterdir()).stderr


def test_a_url_is_added_without_replace_and_outlives_a_later_submission(cli, run, too_large):
    for options in ([], ["--weights-url", "https://example.org/w"], []):
        assert cli("submit", run, "--incomplete", *options).returncode == 0
    assert load_record(ENTRY).weights_url == "https://example.org/w"
    assert "--replace" in cli("submit", run, "--incomplete", "--weights-url", "https://example.org/x").stderr
    assert "https://" in cli("submit", run, "--incomplete", "--weights-url", "weights.bin").stderr
    assert "one run" in cli("submit", run, run, "--weights-url", "https://example.org/w").stderr


def test_replacing_an_entry_leaves_none_of_its_old_weights(cli, run, entry):
    record = load_record(run_record(run))
    record.model_copy(update={"weights_hash": "0" * 64}).save(Path("other.json"))
    assert cli("submit", "other.json", "--incomplete").returncode == 1
    record.save(Path("same.json"))
    assert cli("submit", "same.json", "--incomplete", "--replace").returncode == 0
    assert STORED.exists()
    assert cli("submit", "other.json", "--incomplete", "--replace").returncode == 0
    assert not STORED.parent.exists()


def test_verify_attacks_only_a_named_entry_and_says_what_it_did(cli, entry, monkeypatch):
    assert cli("verify", entry).stdout.startswith(f"{entry}: verified\n")

    def unavailable(settings):
        raise bench.BenchError("The data set is not available.")

    monkeypatch.setattr(replay, "load_source", unavailable)
    for target, reason in (("leaderboards", f"bench verify {entry}"), (entry, "is not available")):
        done = cli("verify", target)
        assert done.returncode == 0, done.stderr
        assert "verified" not in done.stdout and "verdicts were not checked" in done.stdout
        assert "have its hash" in done.stdout and reason in done.stdout
    assert cli("verify", entry, "--checkpoint", STORED.parent).returncode == 1


def test_damaged_weights_fail_every_command_and_change_nothing(cli, entry):
    before = entry.read_bytes()
    STORED.write_bytes(STORED.read_bytes()[:-1])
    for command in (("verify", "leaderboards"), ("verify", entry), ("attack", entry)):
        done = cli(*command)
        assert done.returncode == 1 and "other weights" in done.stderr
    assert entry.read_bytes() == before


def test_an_incomplete_entry_is_unranked_until_it_is_attacked(cli, run, entry):
    assert "--incomplete" in cli("submit", run).stderr
    done = cli("verify", "leaderboards")
    assert done.returncode == 0 and "incomplete" in done.stdout and "lacks pgd-10" in done.stdout
    (row,) = bench.results("leaderboards")
    assert (row["rank"], row["missing"]) == (None, ["pgd-10"])

    shutil.move("runs", "elsewhere")
    assert cli("attack", entry).returncode == 0
    (row,) = bench.results("leaderboards")
    assert (row["rank"], row["missing"]) == (1, [])
    assert "incomplete" not in cli("verify", "leaderboards").stdout
    assert sorted(Path("leaderboards").rglob("*")) == sorted([entry.parent, entry, STORED.parent, STORED])
    shutil.move("elsewhere", "runs")
    assert "also pgd-10" in cli("submit", run, "--incomplete", "--author", "A lab").stderr


def test_attacking_an_entry_gives_what_bench_run_gives(cli, entry):
    before = load_record(entry)
    for attacks in (["pgd-10"], ["cw", "pgd-1"]):
        added = bench.add_attacks(entry, attacks)
        (direct,) = bench.run("quick", "fat", profile="small", attacks=attacks)
        assert untimed(load_record(entry)) == untimed(added) == untimed(direct)
        assert (added.scores, added.command) == (direct.scores, direct.command)
    assert 0 < added.scores["worst_case"] < added.scores["natural"]
    updated = {"evaluation", "scores", "command"}
    assert added.model_dump(exclude=updated) == before.model_dump(exclude=updated)


def test_a_run_s_own_record_can_be_attacked(run, work):
    added = bench.add_attacks(run_record(run))
    (found,) = bench.run("quick", "fat", profile="small")
    assert found.model_dump() == added.model_dump() and work.rounds == 0


def test_a_plugin_s_attack_is_recorded_without_its_folder_and_never_replaced(cli, entry):
    plugin = Path("noise.py").resolve()
    plugin.write_text(NOISE)
    done = cli("attack", entry, "--attack", "noise", "--plugin", plugin)
    assert done.returncode == 0, done.stderr
    assert load_record(entry).command[-4:] == ["--attack", "noise", "--plugin", "noise.py"]
    assert cli("verify", entry).stdout.startswith(f"{entry}: partly verified, without noise")

    before = entry.read_bytes()
    plugin.write_text(NOISE.replace("+ torch", "+ 0 * torch"))
    done = cli("attack", entry, "--attack", "noise", "--plugin", plugin)
    assert "keeps those verdicts" in done.stderr and entry.read_bytes() == before


def test_an_interrupted_attack_goes_on_from_its_last_shard(cli, entry, monkeypatch):
    before, attack, starts = entry.read_bytes(), Judge.perturbed, []

    def interrupted_once(judge, method, trial):
        if method.name.startswith("pgd"):
            starts.append(int(trial.positions[0]))
            if len(starts) == 3:
                raise KeyboardInterrupt
        return attack(judge, method, trial)

    monkeypatch.setattr(Judge, "perturbed", interrupted_once)
    assert cli("attack", entry).returncode == 130 and entry.read_bytes() == before
    assert cli("attack", entry).returncode == 0
    assert starts == [0, 20, 40, 40]
    assert not list(Path("cache").rglob("*.json"))
    assert untimed(load_record(entry)) == untimed(*bench.run("quick", "fat", profile="small"))


def test_a_near_tie_that_flips_on_this_machine_loses_nothing(entry, monkeypatch):
    before = load_record(entry).evaluation
    row = int(np.flatnonzero(before.clean & ~before.robust("fgsm"))[0])
    label = int(before.labels[row])
    image = replay.recorded_split(load_record(entry)).test.inputs[row]
    logits = Judge.logits

    def rounded_otherwise(judge, batch):
        """On one example, a wrong class wins by a rounding error."""
        values = logits(judge, batch).clone()
        tied = (batch.x.cpu() == image).flatten(1).all(1)
        values[tied, label - 1] = torch.nextafter(values[tied, label], values.new_tensor(torch.inf))
        return values

    monkeypatch.setattr(Judge, "logits", rounded_otherwise)
    after = bench.add_attacks(entry).evaluation
    assert np.array_equal(after.clean, before.clean)
    assert after.attacks["fgsm"].model_dump() == before.attacks["fgsm"].model_dump()
    assert "pgd-10" in after.attacks
    (again,) = bench.run("quick", "fat", profile="small", attacks=["cw"])
    assert list(again.evaluation.attacks) == ["fgsm", "cw"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("clean", "contradicts"), ("data", "not the record's"), ("scores", "its natural is")],
)
def test_a_record_that_does_not_fit_is_left_as_it_is(cli, entry, fault, message):
    record = load_record(entry)
    if fault == "clean":
        record.evaluation.clean[:] = True
    if fault == "data":
        record.data.split_hash = "0" * 16
    rewrite(entry, record)
    if fault == "scores":
        record.scores["natural"] = 1.0
        record.save(entry)
    before = entry.read_bytes()
    done = cli("attack", entry)
    assert done.returncode == 1 and message in done.stderr and entry.read_bytes() == before


def test_the_audit_is_updated_and_keeps_a_flag_that_only_another_machine_raised(entry, monkeypatch):
    record = load_record(entry)
    record.evaluation.flags = [Flag(name=name, detail="") for name in ("settled", "elsewhere")]
    record.environment["device"] = "CPU: another"
    rewrite(entry, record)

    def audit(evaluation, *_, **__):
        return [Flag(name="new" if "pgd-10" in evaluation.attacks else "settled", detail="")]

    monkeypatch.setattr(evaluator, "find_flags", audit)
    added = bench.add_attacks(entry)
    assert [flag.name for flag in added.evaluation.flags] == ["new", "elsewhere"]
    assert added.environment["device"] == "CPU: another"
    assert torch.__version__.partition("+")[0] in added.environment["pgd-10 ran on"]


def test_weights_at_a_url_are_fetched_checked_and_kept(cli, run, too_large, site):
    done = cli("submit", run, "--incomplete", "--weights-url", f"{site}/fat.bin")
    assert done.returncode == 0 and "--weights-url" not in done.stderr
    assert "--download" in cli("verify", ENTRY).stdout
    assert "404" in cli("attack", ENTRY).stderr

    published = Path("site/fat.bin")
    published.write_text("<html>Sign in</html>")
    assert "does not have the record's hash" in cli("attack", ENTRY).stderr
    assert not list(Path("cache/weights").iterdir())

    shutil.copy(run / "checkpoint/model.safetensors", published)
    assert cli("attack", ENTRY).returncode == 0
    published.unlink()
    assert cli("verify", ENTRY, "--download").stdout.startswith(f"{ENTRY}: verified")
    assert untimed(load_record(ENTRY)) == untimed(*bench.run("quick", "fat", profile="small"))


def test_a_text_entry_keeps_its_adapter_and_is_attacked_from_it(cli, tmp_path, monkeypatch):
    values = {
        "modality": "text",
        "data": write_reviews(tmp_path / "reviews.csv"),
        "model": save_base(tmp_path / "llama", "llama"),
        "max_length": 64,
        "clients": 2,
        "rounds": 1,
        "lr": 0.02,
        "eps": 0.05,
        "test_size": 10,
        "attacks": ["fgsm", "pgd-2"],
    }
    Path("reviews.toml").write_text(
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    )
    monkeypatch.setattr(suites, "_FOLDER", tmp_path)
    bench.run("reviews", "fedavg", profile="small", attacks=["fgsm"])
    entry = Path(cli("submit", *Path("runs/reviews").iterdir(), "--incomplete").stdout.strip())
    stored = sorted(path.name for path in entry.with_suffix("").iterdir())
    assert stored == ["adapter_config.json", "adapter_model.safetensors"]
    assert untimed(bench.add_attacks(entry)) == untimed(*bench.run("reviews", "fedavg", profile="small"))
    assert record_paths(Path("leaderboards")) == [entry]
