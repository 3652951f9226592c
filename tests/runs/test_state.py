"""What lasts over rounds, where it may be kept, and what a kill does to it."""

import gc
import re
from pathlib import Path

import pytest
import torch
from short_runs import launch, make_run, only, train_until, write

import bench
from bench.records.record import load_record

pytestmark = pytest.mark.usefixtures("scratch")

HEAD = """
import torch
from torch import nn
from bench import Defence, Wrapper, in_miniature

class Mine(Defence):
    name = "mine"
"""
SCAFFOLD = """
    def loss(self, model, batch, client):
        drift = client.state.get("drift", 0)
        return super().loss(model, batch, client) + (drift * model.head.weight).sum()

    def after_training(self, model, client):
        moved = client.server.weights["head.weight"] - model.head.weight.detach()
        client.state["drift"] = client.state.get("drift", 0) + 0.1 * moved / (client.step * client.lr)
"""


def plugin(body):
    return [write("mine.py", HEAD + body)]


def stopped_and_resumed(plugins, **overrides):
    train_until(make_run("mine", plugins=plugins, **overrides), 2)
    return launch("mine", plugins=plugins, **overrides)


@pytest.mark.parametrize("overrides", [{}, {"clients": 5, "participation": 0.4, "rounds": 6}])
def test_a_clients_state_survives_a_stop(overrides):
    plugins = plugin(SCAFFOLD)
    whole = launch("mine", plugins=plugins, runs="whole", **overrides)
    assert stopped_and_resumed(plugins, **overrides).weights_hash == whole.weights_hash
    assert whole.weights_hash != launch("fedavg", runs="plain", **overrides).weights_hash
    assert len(list(only("clients").iterdir())) <= overrides.get("clients", 2)


def test_a_round_that_was_killed_halfway_leaves_no_state_behind(monkeypatch):
    plugins = plugin(SCAFFOLD)
    whole = launch("mine", plugins=plugins, runs="whole")
    run = make_run("mine", plugins=plugins)
    save = run.store.save_state

    def killed_before_saving(state):
        if state.server.round == 2:
            raise KeyboardInterrupt
        save(state)

    monkeypatch.setattr(run.store, "save_state", killed_before_saving)
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert launch("mine", plugins=plugins).weights_hash == whole.weights_hash


def test_a_damaged_client_file_is_named_and_its_round_repeated(capsys, work):
    plugins = plugin(SCAFFOLD)
    train_until(make_run("mine", plugins=plugins), 2)
    only("client-1-round-2.*").write_bytes(b"")
    record = launch("mine", plugins=plugins)
    assert "client-1-round-2.safetensors is damaged" in capsys.readouterr().err
    assert work.rounds == 4
    assert record.weights_hash == launch("mine", plugins=plugins, runs="whole").weights_hash


def test_a_run_with_client_states_extends(work):
    plugins = plugin(SCAFFOLD)
    launch("mine", plugins=plugins, schedule="constant")
    longer = launch("mine", plugins=plugins, schedule="constant", rounds=5)
    assert work.rounds == 5
    assert (
        longer.weights_hash
        == launch("mine", plugins=plugins, schedule="constant", rounds=5, runs="b").weights_hash
    )


def test_only_the_client_in_training_has_its_state_in_memory():
    most = []

    class Counting(bench.Defence):
        name = "counting"

        def before_training(self, model, client):
            client.state["visits"] = client.state.get("visits", torch.zeros(77)) + 1
            assert bench.in_miniature() or client.state["visits"][0] == client.round + 1
            if client.index == 19:
                gc.collect()
                most.append(
                    sum(type(each) is torch.Tensor and each.shape == (77,) for each in gc.get_objects())
                )

    launch("counting", plugins=[Counting], clients=20, partition="iid", rounds=2)
    assert most == [1, 1]


MOMENTUM = """
    def aggregate(self, updates, server):
        before = server.weights
        super().aggregate(updates, server)
        last = getattr(self, "velocity", dict.fromkeys(before, 0))
        self.velocity = {name: 0.9 * last[name] + server.weights[name] - before[name] for name in before}
        server.weights = {name: before[name] + self.velocity[name] for name in before}
"""
ON_THE_MODEL = """
    def before_training(self, model, client):
        model.head.register_forward_hook(lambda _, __, logits: 0.9 * logits)
"""
CLASS_BUFFER = """
    seen = []

    def loss(self, model, batch, client):
        self.seen.append(batch.x.mean())
        return super().loss(model, batch, client) * len(self.seen) ** -0.5
"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (MOMENTUM, "keeps something on `self` from one round to the next"),
        (CLASS_BUFFER, r"changes `Mine\.seen` as it trains"),
        (ON_THE_MODEL, "would give other numbers after a stop and a resume"),
        ("    def agregate(self, updates, server):\n        pass", "never called. Did you mean 'aggregate'"),
        ("    def __init__(self, mu=1):\n        self.mu = mu", "__init__ is never called"),
    ],
)
def test_state_that_a_stop_would_lose_is_refused_before_training(body, message, work):
    with pytest.raises(bench.BenchError, match=message):
        launch("mine", plugins=plugin(body))
    assert work.rounds == 0


def test_a_variable_that_only_the_real_training_changes_is_refused_before_that_round_is_saved():
    body = """
    def loss(self, model, batch, client):
        if client.round == 2:
            SCALE[0] = 0.1
        return SCALE[0] * super().loss(model, batch, client)

SCALE = [1]
"""
    with pytest.raises(bench.BenchError, match="changes `SCALE` as it trains"):
        launch("mine", plugins=plugin(body), rounds=8)
    assert max(Path("runs").rglob("round-*")).name == "round-000002.safetensors"


@pytest.mark.parametrize("hook", ["setup", "before_training"])
def test_a_defence_may_freeze_the_head(hook):
    from safetensors.torch import load_file

    plugins = plugin(f"    def {hook}(self, model, other):\n        model.head.requires_grad_(False)")
    launch("mine", plugins=plugins)
    initial = make_run("mine", plugins=plugins).build_model().shared()
    trained = load_file(only("checkpoint/model.safetensors"))
    assert [name for name in initial if torch.equal(initial[name], trained[name])] == [
        "head.weight",
        "head.bias",
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("return dict(next(iter(list(updates))).weights)", "must assign to server.weights"),
        ("list(updates); super().aggregate(updates, server)", "iterated over only once"),
    ],
)
def test_an_aggregate_that_sets_no_weights_is_named(lines, message):
    with pytest.raises(bench.BenchError, match=message):
        launch("mine", plugins=plugin(f"    def aggregate(self, updates, server):\n        {lines}"))


REPLAY = """
    def setup(self, model, server):
        self.owners = []

    def loss(self, model, batch, client):
        self.owners.append((client.index, client.round))
        assert in_miniature() or set(self.owners) == {(client.index, client.round)}
        return super().loss(model, batch, client) / len(self.owners)
"""


def test_a_buffer_on_self_reaches_no_other_client_or_round_and_the_record_says_so():
    assert any(
        "dropped when that client is done" in note for note in launch("mine", plugins=plugin(REPLAY)).notes
    )


ON_SELF_WITHIN_A_ROUND = """
    def setup(self, model, server):
        self.model, self.server, self.log = model, server, open("log.txt", "a")
        model.head.register_forward_pre_hook(lambda _, inputs: setattr(self, "features", inputs[0]))

    def message(self, model, client, server):
        self.start = server.weights["head.bias"]
        return {}

    def aggregate(self, updates, server):
        self.broadcast = dict(server.weights)
        super().aggregate(updates, server)
        self.broadcast = None

    def loss(self, model, batch, client):
        loss = super().loss(model, batch, client)
        assert self.model is model and len(self.features) == len(batch)
        for kept in (self.start, self.broadcast["head.bias"], self.server.weights["head.bias"]):
            assert torch.equal(kept, client.server.weights["head.bias"])
        return loss
"""


def test_what_a_round_keeps_on_self_for_itself_still_works():
    record = stopped_and_resumed(plugin(ON_SELF_WITHIN_A_ROUND))
    assert record.weights_hash == launch("fedavg").weights_hash
    assert not any("self" in note for note in record.notes)


HOOKED = """
    def setup(self, model, server):
        model.head.register_forward_hook(lambda _, __, logits: logits.roll(1, 1))
"""


def test_a_hook_from_setup_acts_in_training_only_and_gives_one_number(cli):
    whole = launch("mine", plugins=plugin(HOOKED), runs="whole")
    resumed = stopped_and_resumed(plugin(HOOKED))
    assert whole.scores == resumed.scores
    assert whole.scores["natural"] < 0.15 and whole.history[-1].natural < 0.15
    assert any("outside adapt_model()" in note for note in whole.notes)
    assert "verified" in cli("verify", only("record-*")).stdout


ADAPTED = """
    def adapt_model(self, model):
        return Rolled(model)

class Rolled(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x, mask=None):
        return self.scale * self.inner(x, mask).roll(1, 1)
"""


def test_an_adapted_model_is_rebuilt_by_every_command_that_has_its_defence(cli):
    from safetensors.torch import load_file

    record = stopped_and_resumed(plugin(ADAPTED))
    assert record.scores["natural"] > 0.3
    assert load_file(only("checkpoint/model.safetensors"))["scale"] != 1
    path = only("record-*")
    assert "changes the model, so give its file with --plugin" in cli("verify", path).stderr
    assert "verified" in cli("verify", path, "--plugin", "mine.py").stdout
    assert (
        f"{record.scores['natural']:.2%}"
        in cli("eval", "--model", path, "--plugin", "mine.py", "--attack", "cw").stdout
    )
    assert cli("attack", path, "--attack", "cw", "--plugin", "mine.py").returncode == 0
    assert "cw" in load_record(path).scores
    Path("mine.py").write_text(HEAD + ADAPTED.replace("roll(1", "roll(2"))
    assert (
        "has changed since the record was made, in `Rolled.forward`"
        in cli("verify", path, "--plugin", "mine.py").stderr
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("client.server.weights['head.bias'] = 0", "may read the server's weights and state, and not change"),
        (
            "client.server.weights['head.bias'].add_(1)",
            "may read the server's weights and state, and not change",
        ),
        ("client.server.state.update(a=1)", "may read the server's weights and state, and not change"),
        ("client.state['n'] = 3", "client 0's 'n' has the type int"),
    ],
)
def test_misuse_of_the_seams_is_named(statement, message):
    with pytest.raises(bench.BenchError, match=message):
        launch(
            "mine", plugins=plugin(f"    def before_training(self, model, client):\n        {statement}\n")
        )


def test_extra_steps_inside_the_loss_show_as_passes(cli):
    body = "    def loss(self, model, batch, client):\n"
    body += "        for _ in range(5):\n            model.features(batch.x)\n"
    body += "        return super().loss(model, batch, client)\n"
    assert [entry.passes for entry in launch("mine", plugins=plugin(body)).history] == [6, 6, 6]
    assert launch("fedpgd").history[0].passes == 2
    report = " ".join(cli("report").stdout.split())
    assert re.search(r"in a round: .*mine[^.]* 6\.0", report)
    assert [row["cost"]["passes_per_example"] for row in bench.results() if row["method"] == "fedpgd"] == [2]
