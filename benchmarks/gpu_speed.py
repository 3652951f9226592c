"""The measurements of gpu.py, on ResNet-18 and cifar10-lt at `paper`. Each writes WORK/NAME.json."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyautoattack
import torch
from baselines import Images, PlainResNet, plain_round
from common import footer, timed
from torch import Tensor

from attacks import shorten_autoattack
from bench import Batch, Client, eval_mode, kl_divergence, log_odds
from bench.core.attack import Trial
from bench.runs.plan import parse_assignments, plan
from bench.runs.run import Run
from bench.training.federation import Federation

Result = dict[str, Any]

_AUTOATTACK_IMAGES = 250
_REPLAYS = 20


def make_run(method: str, options: argparse.Namespace, **changes: object) -> Run:
    overrides = parse_assignments(options.set) | changes
    (job,) = plan("cifar10-lt", "paper", methods=[method], seeds=[0], overrides=overrides)
    return Run(job, options.work / "runs")


def make_federation(method: str, options: argparse.Namespace, **changes: object) -> Federation:
    run = make_run(method, options, **changes)
    defence = run.registry.defence(method, run.job.hyperparameters)
    return Federation(run.build_model(), defence, run.split, run.job.settings, run.job.seed)


def warm_seconds(work: Callable[[], object]) -> float:
    """The time of a second call. The first pays for cuDNN's plans, one for each shape of batch."""
    timed(work)
    return timed(work)[0]


def round_speed(options: argparse.Namespace) -> Result:
    """FedPGD, whose plain loop makes the same passes as ours."""
    federation = make_federation("fedpgd", options)
    device = federation.model.device
    parts = [federation.examples[rows] for rows in federation.client_rows]
    clients = [Images(part.inputs.cpu(), part.labels) for part in parts]
    ours = warm_seconds(partial(federation.run_round, federation.start()))
    plain = warm_seconds(partial(plain_round, PlainResNet().to(device), clients, "fedpgd", device))
    return {"plain_seconds": plain, "our_seconds": ours, "speed_up": plain / ours, "aim": 3}


def autoattack_speed(options: argparse.Namespace) -> Result:
    """On the trained FedCART, since AutoAttack spends its time on the examples that survive."""
    run = make_run("fedcart", options)
    if options.rehearse:  # Its step `train` uses another network.
        shorten_autoattack(0.01)
        run = Run(run.job, options.work / "resnet-runs", split=run.split)
        run.train()
    trained = run.store.load_trained()
    if trained is None:
        raise SystemExit("FedCART is not trained yet: run the step `train` first.")
    with run.evaluator(trained) as evaluator:
        judge = evaluator.judge
        batch = judge.model.batch(evaluator.examples[:_AUTOATTACK_IMAGES])
        positions = torch.arange(len(batch))
        clean = judge.right(batch, positions)
        trial = Trial(
            evaluator.examples[positions], clean, positions, run.job.settings, run.split.class_names
        )
        run.registry.attack("fgsm").judged_by(judge, trial)  # Warms up.
        ours, verdicts = timed(lambda: run.registry.attack("aa").judged_by(judge, trial))
        our_logits = judge.logits(batch)

    plain = PlainResNet().to(batch.x.device).eval()
    plain.load_state_dict(dict(zip(plain.state_dict(), judge.model.state_dict().values(), strict=True)))
    x = batch.x.contiguous()
    with torch.no_grad():
        if (plain(x) - our_logits).norm() > 0.02 * our_logits.norm():
            raise SystemExit("The plain ResNet-18 does not compute what ours does.")
    adversary = pyautoattack.AutoAttack(plain, eps=judge.threat.eps, seed=0, device=x.device)
    theirs, (_, predictions) = timed(lambda: adversary.run_standard_evaluation(x, batch.y, batch_size=len(x)))
    return {
        "images": len(x),
        "plain_seconds": theirs,
        "our_seconds": ours,
        "speed_up": theirs / ours,
        "aim": 2,
        "plain_robust": int((predictions == batch.y).sum()),
        "our_robust": int((clean.numpy() & verdicts.right).sum()),
    }


def as_graph(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records the launches of `work`. A replay reads the same memory, and overwrites the same result."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # Libraries allocate at their first calls, which a capture forbids.
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def graph_speed(options: argparse.Namespace) -> Result:
    """The training attack on one batch, with FedCART's loss and with CalFAT's."""
    federation = make_federation("fedpgd", options)
    return {loss: _graph_against_eager(federation, loss) for loss in ("cross-entropy", "kl")}


def _graph_against_eager(federation: Federation, loss: str) -> Result:
    model, settings = federation.model, federation.settings
    examples = federation.examples
    size = min(settings.batch_size, len(examples) // 2)
    client = Client(0, examples, federation.counts[0], 0, federation.threat, settings, federation.slicer)
    first = model.batch(examples[:size])
    batch = Batch(first.x.clone(), first.y.clone())
    noise = 0.001 * torch.randn_like(batch.x)

    def logits(x: Tensor) -> Tensor:
        with torch.no_grad(), eval_mode(model):
            result: Tensor = model(x)
        return result

    def eager() -> Tensor:
        mixed = settings.precision == "bf16"
        with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            if loss == "cross-entropy":
                return client.attack(model, batch, start=batch.x + noise)
            clean = logits(batch.x)
            return client.attack(
                model, batch, lambda z, rows: kl_divergence(clean[rows], z), start=batch.x + noise
            )

    def gain(x: Tensor) -> float:
        """How far the attack has raised its loss, outside mixed precision."""
        if loss == "kl":
            return float(kl_divergence(logits(batch.x), logits(x)).mean())
        return float((log_odds(logits(x), batch.y) - log_odds(logits(batch.x), batch.y)).mean())

    captured = model.device.type == "cuda"
    replay = as_graph(eager) if captured else eager
    # A graph that had kept the old images or weights would now disagree.
    second = model.batch(examples[size : 2 * size])
    batch.x.copy_(second.x)
    batch.y.copy_(second.y)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    expected = eager()
    actual = replay().clone()
    repeats = _REPLAYS if captured else 1
    eager_seconds = warm_seconds(lambda: [eager() for _ in range(repeats)]) / repeats
    graph_seconds = warm_seconds(lambda: [replay() for _ in range(repeats)]) / repeats
    equal_pixels = float((actual == expected).float().mean())
    equal_pixels_of_eager = float((eager() == expected).float().mean())
    gain_ratio = gain(actual) / gain(expected)
    return {
        "captured": captured,
        "eager_seconds": eager_seconds,
        "graph_seconds": graph_seconds,
        "speed_up": eager_seconds / graph_seconds,
        "equal_pixels": equal_pixels,
        "equal_pixels_between_eager_runs": equal_pixels_of_eager,
        "gain_ratio": gain_ratio,
        "agrees": abs(gain_ratio - 1) < 0.03 and equal_pixels > equal_pixels_of_eager - 0.05,
    }


def compile_speed(options: argparse.Namespace) -> Result:
    """The first round of FedPGD from the same weights and seed, with and without `compile`."""
    if options.rehearse:  # It traces a small model, and spares the minutes that generating code takes.
        torch.compile = partial(torch.compile, backend="eager")
        options.set.append("model=light")
    eager = make_federation("fedpgd", options)
    compiled = make_federation("fedpgd", options, compile=True)
    names = [name for name, _ in eager.model.named_parameters()]
    before = eager.start().weights

    def first_round(federation: Federation) -> tuple[float, float, Tensor]:
        """Its seconds, its loss, and its change to the parameters."""
        federation.model.load_shared(before)
        server = federation.start()
        seconds, entry = timed(lambda: federation.run_round(server))
        return (
            seconds,
            entry.loss,
            torch.cat([(server.weights[name] - before[name]).flatten() for name in names]),
        )

    _, _, float32_change = first_round(make_federation("fedpgd", options, precision="fp32"))
    first_round(eager)  # Warms up.
    eager_seconds, eager_loss, eager_change = first_round(eager)
    cold_seconds, _, _ = first_round(compiled)
    seconds, loss, change = first_round(compiled)
    # Training goes on without the compiled model if that fails or differs.
    used = compiled._compiled_features != compiled.model.features
    cosine = float(torch.cosine_similarity(change, eager_change, 0))
    # A round amplifies rounding errors, so compiling may move it as much as another precision does.
    cosine_between_precisions = float(torch.cosine_similarity(float32_change, eager_change, 0))
    return {
        "compiled_model_used": used,
        "eager_seconds": eager_seconds,
        "compiled_seconds": seconds,
        "seconds_to_compile": cold_seconds - seconds,
        "speed_up": eager_seconds / seconds,
        "loss_ratio": loss / eager_loss,
        "cosine_of_updates": cosine,
        "cosine_between_precisions": cosine_between_precisions,
        "agrees": used and abs(loss / eager_loss - 1) < 0.03 and cosine > cosine_between_precisions - 0.05,
    }


MEASUREMENTS = {
    "round": round_speed,
    "aa-speed": autoattack_speed,
    "graph": graph_speed,
    "compile": compile_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MEASUREMENTS)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    result = MEASUREMENTS[options.name](options) | {"machine": footer(), "rehearsal": options.rehearse}
    text = json.dumps(result, indent=1)
    (options.work / f"{options.name}.json").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
