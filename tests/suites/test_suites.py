import pytest

from bench import BenchError
from bench.records.record import protocol_hash
from bench.runs.plan import parse_assignments, plan
from bench.suites.suite import PROFILES, load_suite, suite_names


def job(*assignments, method="fedcart", **options):
    return plan("cifar10-lt", "small", methods=[method], overrides=parse_assignments(assignments), **options)[
        0
    ]


def protocol(*assignments):
    return protocol_hash("cifar10-lt", "small", job(*assignments).settings, "data")


@pytest.mark.parametrize("name", suite_names())
def test_every_profile_of_every_suite_is_valid(name):
    for profile in PROFILES:
        suite = load_suite(name, profile)
        assert suite.header.description
        assert [each.method for each in plan(name, profile)] == list(suite.header.methods)


def test_the_paper_profile_is_fedcarts_protocol_and_small_keeps_its_data_and_threat():
    paper, small = (load_suite("cifar10-lt", profile).settings() for profile in ("paper", "small"))
    assert (paper.rho, paper.beta, paper.clients, paper.rounds, paper.train_steps) == (50, 0.5, 5, 150, 10)
    assert (paper.eps, paper.model, paper.test_size) == (8 / 255, "resnet18-cifar", None)
    for key in ("data", "rho", "beta", "clients", "partition", "norm", "eps", "attacks"):
        assert getattr(paper, key) == getattr(small, key)


@pytest.mark.parametrize(
    "change",
    [
        "eps=0.031",
        "attack_eps=4/255",
        "test_size=100",
        "rounds=3",
        "train_steps=7",
        'attacks=["pgd-5"]',
        "split=validation",
    ],
)
def test_another_threat_or_budget_is_another_protocol(change):
    assert protocol(change) != protocol()


@pytest.mark.parametrize("change", ["eps=8/255", "lr=0.5", "iota=2", "norm=Linf", "track_every=2"])
def test_tuning_keeps_the_protocol(change):
    assert protocol(change) == protocol()


def test_a_jobs_command_gives_the_same_job():
    first = job("iota=2", "align=false", "eps=4/255", "test_size=null", 'attacks=["fgsm", "cw"]', "beta=0.5")
    assert set(first.overrides) == {"fedcart.iota", "fedcart.align", "eps", "test_size", "attacks"}
    assert (
        job(*(word for flag, word in zip(first.command, first.command[1:], strict=False) if flag == "--set"))
        == first
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan("cifar10-tl", "small"), "Did you mean 'cifar10-lt'"),
        (lambda: plan("cifar10-lt", "smal"), "Did you mean 'small'"),
        (lambda: job(method="FedCart"), "Did you mean 'fedcart'"),
        (lambda: job(attacks=["fgms"]), "Did you mean 'fgsm'"),
        (lambda: job(attacks=["pgd20"]), "Did you mean 'pgd-K'"),
        (lambda: job(attacks=["autoattack"]), "Did you mean 'aa'"),
        (lambda: job(attacks=["pgd-0"]), "needs a number of steps"),
        (lambda: job("round=3"), "Did you mean 'rounds'"),
        (lambda: job("fedcart.iotta=3"), "Did you mean 'iota'"),
        (lambda: job("rounds"), "KEY=VALUE"),
        (lambda: job("rounds=0"), "rounds = 0"),
        (lambda: job("rounds=true"), "rounds = True"),
        (lambda: job("train_step_size=2/255"), "is a share of eps"),
        (lambda: job("beta=0"), "beta = 0"),
        (lambda: job("lr=nan"), "lr = nan"),
        (lambda: job("eps=8"), "Did you mean 8/255"),
        (lambda: job("eps=1/0"), "fraction"),
        (lambda: job("temperature=-1"), "temperature = -1"),
        (lambda: job("iota=inf"), "iota = inf"),
        (lambda: job("natural_loss=false", "adversarial_loss=false"), "at least one"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(BenchError, match=message):
        call()


def test_a_suite_file_extends_a_suite_and_may_have_a_bom(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        'extends = "cifar10-lt"\r\nrounds = 3\r\n[defences.fat]\r\nlr = 0.5\r\n', encoding="utf-8-sig"
    )
    suite = load_suite(str(path), "small")
    assert (suite.name, suite.settings().rounds, suite.settings().model) == ("mine", 3, "light")
    assert suite.settings("fat").lr == 0.5 != suite.settings("fedavg").lr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds = ", "Cannot read the suite file"),
        ('extends = "mine.toml"', "extends itself"),
        ('data = "digits"\nmodel = "mlp"', "eps is missing"),
        ('extends = "digits-lt"\nmethod = ["fat"]', "Did you mean 'methods'"),
        ('extends = "digits-lt"\n[profiles.smal]', "Did you mean 'small'"),
        ('extends = "digits-lt"\n[defences.fatt]\nlr = 1', "Did you mean 'fat'"),
        ('extends = "digits-lt"\n[defences.fat]\nrounds = 1', "rounds"),
    ],
)
def test_a_faulty_suite_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(BenchError, match=message):
        plan(str(tmp_path / "mine.toml"), "small")


def test_one_method_can_be_tuned_alone_and_attacks_need_no_quotes():
    changes = parse_assignments(["fat.lr=0.7", "attacks=[fgsm, cw]"])
    fat, fedavg = plan("digits-lt", "small", methods=["fat", "fedavg"], overrides=changes)
    assert fat.settings.lr == 0.7 != fedavg.settings.lr
    assert fat.attacks == fedavg.attacks == ("fgsm", "cw")


@pytest.mark.parametrize("start", ["extends = 'cifar10-lt'", "data = 'digits'\nmodel = 'mlp'\neps = 0.1"])
def test_smoke_is_short_whatever_the_top_level_says(tmp_path, start):
    path = tmp_path / "mine.toml"
    path.write_text(f"{start}\nrounds = 50\ntest_size = 900\n[profiles.smoke]\ntest_size = 7")
    smoke, small = (load_suite(str(path), profile).settings() for profile in ("smoke", "small"))
    assert (smoke.rounds, smoke.test_size, small.rounds, small.test_size) == (2, 7, 50, 900)


def test_a_suite_of_deeply_nested_arrays_is_refused(tmp_path):
    (tmp_path / "deep.toml").write_text(f"class_order = {'[' * 5000}{']' * 5000}")
    with pytest.raises(BenchError, match="Cannot read the suite file"):
        load_suite(str(tmp_path / "deep.toml"), "small")
