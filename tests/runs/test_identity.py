"""A result is named by what really ran: any change to that trains again, and nothing else does."""

import argparse
import importlib
import json
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
import torch
from short_runs import write
from torch import nn

import bench
from bench.core.threat import Threat
from bench.images import networks
from bench.plugins.versions import begin_command, code_hash
from bench.records.identity import Behaviour
from bench.training import miniature

pytestmark = pytest.mark.usefixtures("scratch")

QUICK = {"rounds": 3, "clients": 2, "train_size": 64, "track_every": "null"}
DEFENCE = """
import json, os, sys
from pathlib import Path
import torch
from torch.nn.functional import cross_entropy
from bench import Defence
{top}

class Mine(Defence):
    name = "{name}"

    def loss(self, model, batch, client):
        {inside}
        scale = {scale}
        return scale * cross_entropy(model(batch.x), batch.y)
"""


def defence(scale, top="", inside="", name="mine"):
    return DEFENCE.format(scale=scale, top=top, inside=inside, name=name)


def run(method="mine", plugins=("mine.py",), runs="runs", seeds=(), **overrides):
    methods = method if isinstance(method, list) else [method]
    options = {"profile": "smoke", "attacks": ["fgsm"], "plugins": plugins, "runs": runs, "seeds": seeds}
    records = bench.run("digits-lt", methods, overrides=QUICK | overrides, **options)
    return records if len(records) > 1 else records[0]


def weights_at(scale):
    """What a loss of this scale trains, from a file with nothing else in it."""
    write("plain.py", defence(scale))
    return run(plugins=["plain.py"], runs="plain").weights_hash


def put(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def folders():
    return sorted(Path("runs").glob("*/*"))


def number_file(name):
    return lambda value: put(name, f"SCALE = {value}")


def tensor_file(value):
    from safetensors.torch import save_file

    torch.save(torch.tensor(float(value)), "lab/scale.pt")
    save_file({"scale": torch.tensor(float(value))}, "lab/scale.safetensors")


def config_file(value):
    put("lab/config.json", json.dumps({"scale": value}))


PARENT = "sys.path.insert(0, str(Path(__file__).parents[1]))\n"
CONFIG = "json.loads((Path(__file__).parent / ('con' + f'{\"fig\"}.json')).read_text())['scale']"
EDITS = {
    "beside": (defence("SCALE", "from utils import SCALE"), number_file("lab/utils.py")),
    "attribute": (defence("utils.SCALE", "import utils"), number_file("lab/utils.py")),
    "package": (defence("SCALE", "from myproj.losses import SCALE"), number_file("lab/myproj/losses.py")),
    "submodule": (
        defence("myproj.losses.SCALE", "import myproj.losses"),
        number_file("lab/myproj/losses.py"),
    ),
    "parent": (defence("SCALE", PARENT + "from common import SCALE"), number_file("common.py")),
    "in a function": (defence("SCALE", inside="from utils import SCALE"), number_file("lab/utils.py")),
    "by name": (defence("__import__('uti' + 'ls').SCALE"), number_file("lab/utils.py")),
    "config at import": (defence("SCALE", f"SCALE = {CONFIG}"), config_file),
    "config in training": (defence(CONFIG), config_file),
    "cached config": (
        defence("read()", f"import functools\n@functools.cache\ndef read(): return {CONFIG}"),
        config_file,
    ),
    "pickled tensor": (defence("torch.load('lab/scale.pt')"), tensor_file),
    "safetensors": (
        defence("load_file('lab/scale.safetensors')['scale']", "from safetensors.torch import load_file"),
        tensor_file,
    ),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edit_to_what_the_code_uses_trains_again_and_undoing_it_does_not(case, work):
    source, edit = EDITS[case]
    if case != "by name":  # The others must be seen even where the miniature's numbers do not move.
        source = source.replace("return scale *", "return (scale if len(batch) > 4 else 1) *")
    put("lab/mine.py", source)
    hashes = []
    for value in (1, 2, 1):
        edit(value)
        hashes.append(run(plugins=["lab/mine.py"]).weights_hash)
    assert work.rounds == 2 * 3
    assert hashes == [weights_at(1), weights_at(2), weights_at(1)]
    assert len(folders()) == 2


LATE = {
    "a file": (CONFIG, "", config_file),
    "a cached file": (f"CACHE.get(0) or CACHE.setdefault(0, {CONFIG})", "CACHE = {}", config_file),
    "a script": ("runpy.run_path('lab/u' + 'tils.py')['SCALE']", "import runpy", number_file("lab/utils.py")),
    "a computed import": (
        "importlib.import_module(KIND).SCALE",
        "import importlib\nKIND = 'late'",
        number_file("lab/late.py"),
    ),
}


@pytest.mark.parametrize("case", LATE)
def test_what_only_the_real_training_reads_counts_for_every_seed(case, work):
    read, top, edit = LATE[case]
    put("lab/mine.py", defence(f"({read}) if client.round == 1 else 1", top))
    hashes = []
    for value in (1, 22, 1):
        edit(value)
        hashes.append(
            [record.weights_hash for record in run(plugins=["lab/mine.py"], rounds=5, seeds=[0, 1])]
        )
    assert work.rounds == 4 * 5
    assert hashes[0] == hashes[2] and not set(hashes[0]) & set(hashes[1])
    assert [row["seeds"] for row in bench.results()] == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("top", "scale"),
    [
        ("def late(): return VALUE", "globals()['la' + 'te']()"),
        ("os.environ['SCALE'] = 'VALUE'", "float(os.environ['SCALE'])"),
        ("def patch(): return VALUE\njson.patched = patch", "json.patched()"),
        (
            "import functools\n@functools.singledispatch\ndef f(x): pass\n@f.register\ndef _(x: int): return VALUE",
            "f(0)",
        ),
    ],
)
def test_what_the_file_reaches_without_naming_it_counts(top, scale, monkeypatch):
    monkeypatch.setenv("SCALE", "")
    monkeypatch.setattr(json, "patched", None, raising=False)
    for value in (1, 2):
        write("mine.py", defence(f"{scale} if len(batch) > 4 else 1", top.replace("VALUE", str(value))))
        assert run().weights_hash == weights_at(value)


def test_an_attack_is_known_by_a_file_in_a_folder_that_it_names(work):
    source = "import json, bench\nfrom pathlib import Path\nclass Shift(bench.Attack):\n    name = 'shift'\n"
    source += "    def propose(self, target, batch):\n"
    source += "        return batch.x + json.loads((Path('lab') / f'{self.name}.json').read_text())\n"
    put("attack.py", source)
    hashes = []
    for shift in ("0", "1"):
        put("lab/shift.json", shift)
        [record] = bench.run(
            "digits-lt", ["fedavg"], profile="smoke", attacks=["shift"], plugins=["attack.py"]
        )
        hashes.append(record.evaluation.attacks["shift"].code_hash)
    assert hashes[0] != hashes[1] and work.rounds == 2


def test_a_tensorboard_writer_and_a_clock_neither_hang_nor_rename_the_code(work):
    top = "import time\nfrom torch.utils.tensorboard import SummaryWriter\nLOG = SummaryWriter()\nSTART = time.time()"
    write("mine.py", defence(1, top, "LOG.add_scalar('seconds', time.time() - START, client.step)"))
    assert run(rounds=8).created == run(rounds=8).created
    assert work.rounds == 8


def test_two_plugins_have_their_own_helpers_of_one_name():
    for owner, scale in (("alice", 1), ("bob", 2)):
        put(f"{owner}/utils.py", f"SCALE = {scale}")
        put(f"{owner}/extra/late.py", f"SCALE = {scale}")
        top = "import importlib\nfrom utils import SCALE\nassert importlib.import_module('utils').SCALE == SCALE"
        put(f"{owner}/defence.py", defence("(SCALE + late.SCALE) / 2", top, "from extra import late", owner))
    alice, bob = run(["alice", "bob"], ["alice/defence.py", "bob/defence.py"])
    assert [alice.weights_hash, bob.weights_hash] == [weights_at(1), weights_at(2)]


def test_a_plugin_neither_takes_nor_replaces_the_calling_programs_module(monkeypatch):
    put("utils.py", "SCALE = 1")
    put("bob/utils.py", "SCALE = 2")
    put("bob/mine.py", defence("SCALE", "from utils import SCALE"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "utils", None)
    del sys.modules["utils"]
    own = importlib.import_module("utils")
    assert run(plugins=["bob/mine.py"]).weights_hash == weights_at(2)
    assert sys.modules["utils"] is own


def test_a_model_and_a_defence_share_the_file_that_both_import():
    put("layers.py", "from torch import nn\nclass Special(nn.Linear): pass")
    put("net.py", "from layers import *\ndef build(): return nn.Sequential(nn.Flatten(), Special(64, 10))")
    put("mine.py", defence("1", "from layers import Special", "assert isinstance(model.head, Special)"))
    assert run(model="net.py:build").identity.behaviour.failure is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('    name = "', '    """A docstring."""\n    name = "'),
        ("        scale =", '        """Another."""\n        # A comment.\n        scale ='),
        ("class Mine", "class Unrelated:\n    size = 3\n\nUNUSED = 4\nx = 5\n\nclass Mine"),
        ("batch, client)", "batch: 'Batch', client) -> torch.Tensor"),
        ("model(batch.x), batch.y", "\n model(batch.x),\n batch.y,\n"),
    ],
)
def test_a_harmless_edit_runs_nothing(old, new, work):
    source = defence("SCALE", "SCALE = 2")
    write("mine.py", source)
    first = run()
    Path("mine.py").write_text(source.replace(old, new))
    assert old in source and run().created == first.created
    assert work.rounds == 3


def test_the_examples_hash_is_the_same_on_every_python():
    """CI runs this on two. The shipped entries share a row with a user's new seeds only while it holds."""
    root = Path(__file__).parents[2]
    record = run("fedbalm", [root / "examples/fedbalm.py"])
    for entry in root.glob("leaderboards/*/fedbalm-*.json"):
        assert json.loads(entry.read_text())["code_hash"] == record.code_hash


def test_each_value_of_a_closure_gets_its_own_result():
    hashes = []
    for scale in (1, 2):

        class Mine(bench.Defence):
            name = "mine"

            def loss(self, model, batch, client):
                return (scale if len(batch) > 4 else 1) * super().loss(model, batch, client)  # noqa: B023

        hashes.append(run(Mine, ()).weights_hash)
    assert hashes == [weights_at(1), weights_at(2)]


NOTEBOOK = """
import argparse, torch
from bench import Defence

SCALE = 1.0
args = argparse.Namespace(weight=1.0)
prior = torch.zeros(10)
criterion = torch.nn.CrossEntropyLoss()
kinds = {"a", "b", "c"}

def helper(logits):
    return [SCALE * each for each in logits]

class Mine(Defence):
    name = "mine"
    sharpness = 2

    def loss(self, model, batch, client):
        logits = sum(helper([model(batch.x)])) * self.sharpness + prior
        return args.weight * criterion(logits, batch.y) * len(kinds)
"""


@pytest.mark.parametrize(
    ("cell", "changes"),
    [
        (NOTEBOOK, False),
        ("unrelated = 3; x = 1; model = 2", False),
        ("SCALE = -1.0", True),
        ("def helper(logits):\n    return -logits", True),
        ("Mine.sharpness = 3", True),
        ("args.weight = 2.0", True),
        ("prior[3] = 1", True),
        ("criterion.label_smoothing = 0.1", True),
        ("kinds.add('d')", True),
    ],
)
def test_a_notebooks_class_is_known_by_all_that_it_reaches(monkeypatch, cell, changes):
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    exec(NOTEBOOK, vars(notebook))
    before = code_hash(notebook.Mine)
    exec(cell, vars(notebook))
    begin_command()
    assert (code_hash(notebook.Mine) != before) == changes


def test_a_class_whose_file_was_edited_after_its_import_is_named_by_what_ran(monkeypatch):
    write("imported.py", defence(1))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "imported", None)
    del sys.modules["imported"]
    old = importlib.import_module("imported").Mine
    write("imported.py", defence(2))
    assert run(old, ()).weights_hash == weights_at(1)
    assert run(plugins=["imported.py"]).weights_hash == weights_at(2)


def test_names_that_differ_only_in_symbols_are_two_runs():
    write("mine.py", defence(1, name="fedat+") + defence(2, name="fedat++").replace("Mine", "Other"))
    records = run(["fedat+", "fedat++"])
    assert [record.weights_hash for record in records] == [weights_at(1), weights_at(2)]


def test_a_change_outside_the_code_trains_into_a_new_folder_and_row_and_says_why(monkeypatch, capsys, work):
    write("mine.py", defence("float(os.environ['SCALE'])", inside="client.progress"))
    for scale, seed in (("1", 0), ("2", 0), ("2", 1), ("1", 0), ("2", 0)):
        monkeypatch.setenv("SCALE", scale)
        run(seeds=[seed])
    assert work.rounds == 3 * 3
    assert capsys.readouterr().err.count("is kept: a miniature of it gives other numbers") == 1
    rows = bench.results()
    assert sorted(row["seeds"] for row in rows) == [[0], [0, 1]]


def test_the_miniature_reaches_the_last_round(monkeypatch):
    write("mine.py", defence("float(os.environ['LATE']) if client.progress > 0.85 else 1"))
    hashes = set()
    for value in "12":
        monkeypatch.setenv("LATE", value)
        hashes.add(run(rounds=10).weights_hash)
    assert len(hashes) == 2


@pytest.mark.parametrize("edit", ["core", "model"])
def test_an_edit_to_the_core_or_a_built_in_model_trains_again(edit, monkeypatch):
    before = run("fedpgd", ())
    if edit == "core":
        monkeypatch.setattr(Threat, "step_size", lambda self, steps: self.eps / 8)
    else:
        monkeypatch.setattr(networks.Centre, "forward", lambda self, x: (x - 0.5) * 4.01)
    after = run("fedpgd", ())
    assert before.weights_hash != after.weights_hash == run("fedpgd", (), runs="fresh").weights_hash
    assert (
        len({row["label"] for row in bench.results([before, after.model_copy(update={"created": "2"})])}) == 2
    )


def test_an_edited_built_in_counts_as_a_users(monkeypatch):
    from bench.trainers import start
    from bench.trainers.fedmart import FedMART

    begin_command()
    declared = code_hash(FedMART)
    monkeypatch.setattr(start, "_NOISE", 0.002)
    begin_command()
    assert code_hash(FedMART) != declared == "c315649b35a4d3e4"
    monkeypatch.undo()
    begin_command()


def test_another_machines_rounding_is_tolerated_and_this_ones_is_not(monkeypatch, work):
    run("fedpgd", ())
    monkeypatch.setattr(networks.Centre, "forward", lambda self, x: (x - 0.5) * 4.001)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(miniature, "arithmetic", lambda: "another")
        run("fedpgd", ())
    assert work.rounds == 3
    run("fedpgd", ())
    assert work.rounds == 6
    assert not Behaviour(arithmetic="a", numbers=[1.0]).matches(Behaviour(arithmetic="b", numbers=[1.1]))


def test_the_miniature_leaves_no_trace_and_a_log_does_not_rename_the_code(work):
    seen = []
    args = argparse.Namespace(calls=0)

    class Logged(bench.Defence):
        name = "logged"

        def loss(self, model, batch, client):
            seen.append(bench.in_miniature())
            args.calls += 1
            with Path("log.txt").open("a") as log:
                log.write("step\n")
            return super().loss(model, batch, client)

    run(Logged, ())
    run(Logged, ())
    assert work.rounds == 3
    assert seen == [False] * args.calls and args.calls >= 6


def test_a_file_that_changes_under_a_running_training_stops_it():
    config_file(1)
    inside = "import bench; bench.in_miniature() or Path('lab/config.json').write_text('{\"scale\": 22}')"
    put("lab/mine.py", defence(CONFIG, inside=inside))
    with pytest.raises(bench.BenchError, match=r"config\.json has changed since this command began"):
        run(plugins=["lab/mine.py"])
    assert not list(Path("runs").rglob("round-*"))


MODEL = """
import torch
from torch import nn

def build():
    layer = nn.Linear(64, 10)
    layer.weight.data = torch.load("start.pt")
    return nn.Sequential(nn.Flatten(), nn.ReLU(), layer)
"""


@pytest.mark.parametrize("edit", ["code", "weights"])
def test_an_edited_model_has_its_own_board_and_its_old_run_is_not_rebuilt_from_it(edit, cli):
    write("net.py", MODEL)
    torch.save(nn.Linear(64, 10).weight.detach(), "start.pt")
    before = run("fedavg", (), model="net.py:build")
    [folder] = folders()
    assert cli("eval", "--model", folder, "--attack", "fgsm").returncode == 0
    if edit == "code":
        write("net.py", textwrap.dedent(MODEL).replace("ReLU", "Tanh"))
    else:
        torch.save(torch.zeros(10, 64), "start.pt")
    done = cli("eval", "--model", folder, "--attack", "fgsm")
    assert done.returncode == 1 and "net.py:build has changed" in done.stderr
    assert ("model's build" if edit == "code" else "start.pt") in done.stderr
    assert run("fedavg", (), model="net.py:build").protocol != before.protocol


def test_other_weights_in_a_local_model_folder_give_another_board():
    from text_models import save_base, write_reviews

    write_reviews(Path("reviews.csv"), 40)
    put(
        "reviews.toml",
        'modality = "text"\ndata = "reviews.csv"\nmodel = "./base"\neps = 0.05\nmax_length = 16',
    )
    records = []
    for spread in (0.2, 0.1):
        save_base(Path("base"), "bert", initializer_range=spread)
        records += bench.run("reviews.toml", ["fedavg"], profile="smoke", attacks=["fgsm"])
    assert records[0].protocol != records[1].protocol
    assert records[0].identity.behaviour.failure is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "lora_rank=4"], "lora_rank = 4 applies to text models only"),
        (["--set", "max_length=9"], "applies to text models only"),
        (["--set", "partition=iid", "--set", "beta=0.1"], "beta would do nothing"),
        (["--set", "lr=0.1", "--set", "lr=0.2"], "gives lr twice"),
        (["--set", "lr=0.1", "--set", "suite.lr=0.2"], "two values"),
        (["--set", "eps=1e999999999/1"], "expected a number"),
        (["--seed", "9" * 300], "A seed must be smaller"),
        (["--set", "cw.steps=0"], "Attack 'cw': steps = 0"),
        (["--set", "cw.stepz=3"], "Did you mean 'steps'"),
    ],
)
def test_what_would_be_ignored_or_never_end_is_refused(options, message, cli):
    done = cli("run", "--suite", "digits-lt", "--profile", "smoke", *options)
    assert done.returncode == 1 and message in done.stderr
    assert not Path("runs").exists()


def test_a_norm_is_read_in_any_case_or_refused():
    assert Threat("Linf", 0.1).direction(torch.tensor([[3.0, -4.0]])).tolist() == [[1, -1]]
    with pytest.raises(bench.BenchError, match="Unknown norm 'l1'"):
        Threat("l1", 0.1)


def test_set_reaches_an_attacks_fields_on_another_board_without_training(cli, work):
    command = ["run", "--suite", "digits-lt", "--profile", "smoke", "--method", "fedavg", "--attack", "cw"]
    for options in ([], ["--set", "cw.steps=20"], ["--set", "cw.steps=1", "--set", "step_share=0.5"]):
        assert cli(*command, *options).returncode == 0
    usual, changed = sorted(
        map(json.loads, map(Path.read_text, Path("runs").rglob("record-*"))),
        key=lambda r: len(r["overrides"]),
    )
    assert work.rounds == 2
    assert changed["overrides"] == {"cw.steps": 1, "cw.step_share": 0.5}
    right = round(changed["scores"]["natural"] * 20)
    assert changed["evaluation"]["attacks"]["cw"]["gradient_passes"] == right > 0
    assert usual["evaluation"]["attacks"]["cw"]["gradient_passes"] > right
    assert cli(*changed["command"][1:]).stderr.count("finished already") == 1
    done = cli("eval", "--model", folders()[0], "--attack", "square", "--set", "square.queries=7")
    assert "square: Its queries is set to 7." in done.stdout
