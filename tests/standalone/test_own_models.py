"""`bench.evaluate` on models as people write them. The truth is the closed form for a linear model."""

import copy
import sys
import warnings

import numpy as np
import pytest
import torch
from oracles import Linear, exactly_robust, examples_for
from torch import nn
from torch.utils.checkpoint import checkpoint

import bench
from bench import BenchError
from bench._util.tensor_files import save_tensors
from bench.loading.modules import UserClassifier, borrowed
from bench.loading.weight_files import load_weights

EPS = 0.02


class Written(nn.Module):
    def __init__(self, forward, classes=4):
        super().__init__()
        self.fc, self.how = Linear(classes).head, forward

    def forward(self, x):
        return self.how(self.fc, x)


def data(classes=4, n=41):
    examples = examples_for(Linear(classes), n, wrong=3)
    return examples.inputs, examples.labels, exactly_robust(Linear(classes), examples, EPS)


def worst(model, x, y, **options):
    result = bench.evaluate(model, x, y, **{"eps": EPS, "attacks": ["aa-fast"], **options})
    return result.evaluation.worst_case().tolist()


def plain(fc, x):
    return fc(x.flatten(1))


def model_output(fc, x):
    from transformers.modeling_outputs import ImageClassifierOutput

    return ImageClassifierOutput(logits=plain(fc, x), hidden_states=(x,))


class Recomputed(torch.autograd.Function):
    """Checkpointing by hand: it fails on frozen weights, and on a second backward pass."""

    @staticmethod
    def forward(ctx, fc, x, *weights):
        ctx.kept = [(fc, x.detach().requires_grad_(), weights)]
        return plain(fc, x)

    @staticmethod
    def backward(ctx, gradient):
        fc, x, weights = ctx.kept.pop()
        with torch.enable_grad():
            return None, *torch.autograd.grad(plain(fc, x), [x, *weights], gradient)


FORWARDS = {
    "reentrant checkpoint": lambda fc, x: checkpoint(plain, fc, x, use_reentrant=True),
    "softmax in a checkpoint": lambda fc, x: checkpoint(
        lambda x: plain(fc, x).softmax(1), x, use_reentrant=True
    ),
    "checkpoint": lambda fc, x: checkpoint(plain, fc, x, use_reentrant=False),
    "checkpoint by hand": lambda fc, x: Recomputed.apply(fc, x, *fc.parameters()),
    "softmax": lambda fc, x: plain(fc, x).softmax(1),
    "saturated softmax": lambda fc, x: nn.functional.softmax(1000 * plain(fc, x), dim=1),
    "softmax by hand": lambda fc, x: plain(fc, x).exp() / plain(fc, x).exp().sum(1, keepdim=True),
    "log-softmax": lambda fc, x: plain(fc, x).log_softmax(1),
    "sigmoids": lambda fc, x: plain(fc, x).sigmoid(),
    "features first": lambda fc, x: (x.flatten(1), plain(fc, x)),
    "logits and probabilities": lambda fc, x: [plain(fc, x).softmax(1), plain(fc, x), None],
    "dict": lambda fc, x: {"other": -plain(fc, x), "logits": plain(fc, x)},
    "ModelOutput": model_output,
    "N×K×1×1": lambda fc, x: plain(fc, x)[..., None, None],
    "view": lambda fc, x: fc(x.view(-1, 16)),
    "squeeze": lambda fc, x: fc(x.flatten(1)[..., None].squeeze()).log_softmax(1),
    "in place": lambda fc, x: plain(fc, x.sub_(0.5).div_(0.25) * 0.25 + 0.5),
    "no_grad": torch.no_grad()(plain),
    "inference_mode": torch.inference_mode()(plain),
    "detach": lambda fc, x: plain(fc, x).detach(),
    "flat input": lambda fc, x: fc(x),
    "batch of 16": lambda fc, x: fc(x.view(16, -1)),
    "batch of 1": lambda fc, x: fc(x.view(1, -1)).squeeze(),
}


@pytest.mark.parametrize("style", FORWARDS)
def test_any_ordinary_forward_gives_the_exact_answer(style):
    x, y, truth = data()
    before = x.clone()
    assert 0 < truth.sum() < 38
    assert worst(Written(FORWARDS[style]), x, y) == truth.tolist()
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "after",
    [lambda z: z, lambda z: z[:, None], torch.sigmoid, lambda z: 1 / (1 + (-z).exp()), lambda z: z / 1000],
)
def test_one_output_for_two_classes(after):
    x, y, truth = data(2)
    assert worst(Written(lambda fc, x: after(plain(fc, x).diff()[:, 0]), 2), x, y) == truth.tolist()


def test_a_checkpointed_model_trains_with_its_own_gradients():
    x, y, _ = data()
    network = Written(FORWARDS["reentrant checkpoint"])
    with borrowed(network):
        model = UserClassifier(network, (1, 4, 4), 4)
    assert network.fc.weight.grad is None
    x.requires_grad_()
    expected = torch.autograd.grad(nn.functional.cross_entropy(plain(network.fc, x), y), network.fc.weight)
    for _ in range(2):
        nn.functional.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(network.fc.weight.grad, 2 * expected[0])


@pytest.mark.parametrize(
    "forward",
    [
        lambda z, dim: 0.7 * z.softmax(1) + 0.3 * torch.where(dim, -z, z).softmax(1),
        lambda z, dim: torch.where(dim, z.softmax(1).flip(1), z.softmax(1)),
        lambda z, dim: (1e4 * z + 1e5 * dim).sigmoid(),
    ],
    ids=["vote", "gate", "ties"],
)
def test_verdicts_are_the_models_own_where_it_acts_otherwise_than_on_noise(forward):
    model = Written(lambda fc, x: forward(plain(fc, x), x.flatten(1).amax(1, keepdim=True) < 0.3))
    x = data()[0]
    x[1:4] /= 4
    assert bench.evaluate(model, x, model(x).argmax(1), eps=0, attacks=["fgsm"]).worst_case == 1


def test_colour_images_are_not_flattened_in_an_order_of_our_choosing():
    with pytest.raises(BenchError, match="colours may come first or last"):
        worst(nn.Linear(75, 2), torch.rand(6, 5, 5, 3), torch.arange(6) % 2)


def test_a_checkpoint_holds_frozen_weights_and_loads_without_them(tmp_path):
    def build():
        network = nn.Sequential(nn.Flatten(), nn.Linear(16, 5).requires_grad_(False), nn.Linear(5, 4))
        with borrowed(network):
            return UserClassifier(network, (1, 4, 4), 4)

    trained = build()
    trained.save(tmp_path)
    again = build()
    again.load(tmp_path)
    bare = build().network
    load_weights(bare, str(tmp_path / trained.weights_file))
    for network in (again.network, bare):
        torch.testing.assert_close(network.state_dict(), trained.network.state_dict())
    save_tensors(tmp_path / trained.weights_file, trained.shared())
    again.load(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_the_weights_of_a_quantised_model_load(tmp_path):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(16, 4)))

    trained = build()
    torch.save({"epoch": 3, "net": trained.state_dict()}, tmp_path / "int8.pt")
    model = build()
    assert load_weights(model, str(tmp_path / "int8.pt")) == []
    x = data()[0]
    assert torch.equal(model(x), trained(x))


def sequential():
    return nn.Sequential(nn.Flatten(), Linear(4).head)


WRAPPERS = {
    "double": lambda: sequential().double(),
    "DataParallel": lambda: nn.DataParallel(sequential()),
    "scripted": lambda: torch.jit.script(sequential()),
    "traced softmax": lambda: torch.jit.trace(sequential().append(nn.Softmax(1)), torch.rand(3, 1, 4, 4)),
    "frozen": lambda: torch.jit.freeze(torch.jit.script(sequential().eval())),
    "exported": lambda: torch.export.export(sequential(), (torch.rand(8, 1, 4, 4),)).module(),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_wrapped_and_compiled_models(kind):
    if kind in ("scripted", "traced softmax", "frozen") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    x, y, truth = data()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = WRAPPERS[kind]()
    assert worst(model, x, y) == truth.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_is_judged_at_its_own_precision(dtype):
    x, y, truth = data()
    model = sequential().to(dtype)
    result = bench.evaluate(model, x, y, eps=EPS, attacks=["aa-fast"])
    assert result.evaluation.clean.tolist() == (model(x.to(dtype)).argmax(1) == y).tolist()
    assert (result.evaluation.worst_case() != truth).sum() <= 2
    assert next(model.parameters()).dtype == dtype


def test_numpy_inside_forward_is_flagged_and_attacked_without_gradients():
    x, y, _ = data(n=12)
    model = Written(lambda fc, x: plain(fc, torch.from_numpy(x.numpy() * 1)).numpy())
    result = bench.evaluate(model, x, y, eps=0.25, attacks=["pgd-5"])
    assert "gradient-masking" in result.flags
    assert result.worst_case == 0 < result.attacks["pgd-5"]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda fc, x: plain(fc, x).softmax(0), "other images in its batch"),
        (lambda fc, x: plain(fc, (x - x.mean()) / x.std()), "other images in its batch"),
        (lambda fc, x: plain(fc, (x - x.min()) / (x.max() - x.min())), "other images in its batch"),
        (
            lambda fc, x: plain(fc, x) - plain(fc, x).mean(0) + 0.01 * torch.randn(4),
            "other images in its batch",
        ),
        (lambda fc, x: (plain(fc, x), -plain(fc, x)), "several tensors"),
        (lambda fc, x: plain(fc, x).argmax(1), "row of class scores"),
        (lambda fc, x: plain(fc, x) * torch.nan, "not finite"),
        (lambda fc, x: plain(fc, x)[:, :3], "has 3 outputs"),
        (lambda fc, x: plain(fc, x[:, :, :2]), "cannot score inputs of shape"),
    ],
)
def test_a_model_without_a_right_answer_is_refused(forward, message):
    x, y, _ = data()
    with pytest.raises(BenchError, match=message):
        worst(Written(forward), x, y)


class Restless(nn.Module):
    """BatchNorm, dropout, a buffer that counts calls and a weight that its forward constrains."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.5))
        self.fc = nn.Linear(12, 4, bias=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.fc.weight.data = self.fc.weight.data.clamp(-0.2, 0.2)
        return self.fc(self.body(x).view(len(x), -1))


@pytest.mark.parametrize("n", [1, 7, 64])
def test_a_model_in_train_mode_comes_back_untouched(n):
    model, x = Restless(), torch.rand(64, 1, 4, 4)
    model.body[2].eval()
    model.body[0].bias.requires_grad_(False)
    model.fc.weight.grad = torch.ones(4, 12)
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    y = copy.deepcopy(model).eval()(x).argmax(1)

    with torch.inference_mode() if n == 7 else torch.no_grad():
        result = bench.evaluate(model, x[:n], y[:n], eps=1e-6, attacks=["pgd-5"])

    assert result.natural == 1
    assert "random-inference" not in result.flags
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    assert [each.requires_grad for each in model.parameters()] == [True, False, True, True, True]
    assert torch.equal(model.fc.weight.grad, torch.ones(4, 12)) and model.body[0].weight.grad is None
    assert not model.fc._forward_pre_hooks and torch.equal(torch.get_rng_state(), random_state)


def test_inputs_and_labels_in_any_usual_form():
    x, y, truth = data()
    forms = [
        (x.numpy().astype(np.float64), y.numpy().astype(np.uint8)),
        (x[:, 0], y.tolist()),
        (x.flatten(1), y.float()[:, None]),
        (x, nn.functional.one_hot(y)),
        (list(x.clone().requires_grad_()), y),
    ]
    for inputs, labels in forms:
        assert worst(sequential(), inputs, labels) == truth.tolist()
    names = ["d", "c", "b", "a"]
    assert worst(sequential(), x, [names[label] for label in y], class_names=names) == truth.tolist()


def test_channels_last_inputs_reach_the_model_as_given():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(75, 5, bias=False)), torch.rand(30, 5, 5, 3)
    assert bench.evaluate(model, x, model(x).argmax(1), eps=0, attacks="fgsm").worst_case == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: ((x - 0.5) * 8, y), "normalise inside the model"),
        (lambda x, y: (x * 255, y), "divide them by 255"),
        (lambda x, y: (x * torch.nan, y), "not finite"),
        (lambda x, y: (x, y - 1), "label is -1"),
        (lambda x, y: (x, y + 0.5), "not a class"),
        (lambda x, y: (x, y[1:]), "one label for each of 41"),
        (lambda x, y: (x[:0], y[:0]), "no examples"),
        (lambda x, y: (["a text"], [0]), "tokenizer"),
        (lambda x, y: (torch.utils.data.TensorDataset(x), y), "Leave out y"),
    ],
)
def test_bad_data_is_refused(change, message):
    with pytest.raises(BenchError, match=message):
        worst(sequential(), *change(*data()[:2]))


def test_a_pixel_that_rounding_put_below_zero_is_accepted():
    x, y, truth = data()
    x[0, 0, 0, 0] = -3e-8
    assert worst(sequential(), x, y)[1:] == truth.tolist()[1:]


def test_the_standard_attacks_are_the_default_and_eps_may_be_a_fraction():
    x, y, _ = data()
    result = bench.evaluate(sequential(), x, y, eps="64/255")
    assert list(result.attacks) == ["fgsm", "pgd-20", "cw", "aa"]
    assert (result.natural, result.worst_case, result.eps) == (38 / 41, 0, 64 / 255)
    assert "92.68%" in str(result) and "64/255" in str(result)
    with pytest.raises(BenchError, match="Did you mean 8/255"):
        bench.evaluate(sequential(), x, y, eps=8)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_accuracy_against_eps_is_exact(norm, tmp_path):
    examples = examples_for(Linear(4), 41, wrong=3)
    result = bench.evaluate(
        *(sequential(), examples.inputs, examples.labels),
        **{
            "eps": EPS,
            "norm": norm,
            "attacks": ["aa-fast"],
            "sweep": ["1/100", 0.08],
            "plot": tmp_path / "c.pdf",
        },
    )
    assert result.curve == {
        eps: exactly_robust(Linear(4), examples, eps, norm).mean() for eps in (0, 0.01, EPS, 0.08)
    }
    assert (tmp_path / "c.pdf").read_bytes().startswith(b"%PDF")


def test_saved_examples_give_the_same_verdicts_inside_the_ball_and_the_box(tmp_path):
    model, x = (
        sequential(),
        torch.rand(300, 1, 4, 4, generator=torch.Generator().manual_seed(0)).round(decimals=1),
    )
    y = model(x).argmax(1)
    y[:9] = (y[:9] + 1) % 4
    names = ["$\\bad{", "b", "c", "d"]
    options = {"save": tmp_path / "adv.npz", "sheet": tmp_path / "sheet.png", "class_names": names}
    result = bench.evaluate(model, x, y, eps=0.05, attacks=["fgsm", "pgd-2"], limit=280, **options)

    saved = np.load(tmp_path / "adv.npz")
    assert saved["index"].tolist() == result.rows and saved["y"].tolist() == y[result.rows].tolist()
    expected = {"x": result.evaluation.worst_case()}
    expected |= {f"x_{name}": verdicts.right for name, verdicts in result.evaluation.attacks.items()}
    for name, verdicts in expected.items():
        adversarial = torch.from_numpy(saved[name])
        assert ((model(adversarial).argmax(1).numpy() == saved["y"]) == verdicts).all()
        assert (adversarial - x[result.rows]).abs().max() <= 0.05 + 1e-7
        assert adversarial.min() >= 0 and adversarial.max() <= 1
    assert 0 < saved["robust"].mean() == result.worst_case < result.natural
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")


def test_a_limit_samples_every_class_of_sorted_data():
    x, y, _ = data(n=200)
    order = y.argsort()
    result = bench.evaluate(sequential(), x[order], y[order], eps=0.3, attacks=["fgsm"], limit=20)
    assert np.abs(np.bincount(result.evaluation.labels) - y.bincount().numpy() / 10).max() < 1


def test_torchattacks_runs_at_our_radius():
    pytest.importorskip("torchattacks")
    x, y, truth = data(2)
    model = nn.Sequential(nn.Flatten(), Linear(2).head)
    names = ["torchattacks:FGSM", "torchattacks:mifgsm", "torchattacks:APGD"]
    result = bench.evaluate(model, x, y, eps=EPS, attacks=names)
    assert [result.evaluation.robust(name).tolist() for name in names] == [truth.tolist()] * 3
    for name, message in [("CW", "an L2 attack"), ("MIFGS", "Did you mean"), ("OnePixel", "L0")]:
        with pytest.raises(BenchError, match=message):
            bench.evaluate(model, x, y, eps=EPS, attacks=[f"torchattacks:{name}"])


def test_torchattacks_missing_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(BenchError, match=r"\[torchattacks\]"):
        worst(sequential(), *data()[:2], attacks=["torchattacks:PGD"])
