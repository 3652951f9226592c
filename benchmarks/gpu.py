"""Half an hour on one GPU: tests, timings, and records of FedCART and CalFAT on cifar10-lt at `paper`.

Repeat `python benchmarks/gpu.py --out DIR` while it exits with 3. docs/gpu.md explains the steps.
This file and its two helpers import only the standard library, since they may have to install the rest.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gpu_offline import ROOT, install, pack
from gpu_transfer import Report, hand_back, missing_weights, restore

METHODS = ("fedcart", "calfat")
CHEAP_ATTACKS = ("fgsm", "pgd-20", "cw")
RUN_AGAIN = 3
_LOG_LINES = 25
_SECONDS_TO_START = 30
_REHEARSAL = ("train_size=10", "clients=2", "min_client_size=1", "rounds=2", "train_steps=1")
_REHEARSAL += ("precision=fp32", "test_size=10", "track_size=4", "track_attack=fgsm")


@dataclass(frozen=True)
class Step:
    name: str
    commands: dict[str, list[str]]
    """They run side by side. Each has a log, under its key."""
    limit: float | None = None
    """The seconds after which it is given up. Without a limit, it goes on in the next call."""
    needs_weights: bool = False


def make_steps(work: Path, rehearse: bool) -> list[Step]:
    """Records come before the dearer timings, in case the time runs out."""
    changes = [f"--set={change}" for change in _REHEARSAL] if rehearse else []

    def measurement(name: str, limit: float, needs_weights: bool = False) -> Step:
        command = [str(ROOT / "benchmarks/gpu_speed.py"), name, f"--work={work}", *changes]
        return Step(name, {name: command + ["--rehearse"] * rehearse}, limit, needs_weights)

    def runs(name: str, attacks: tuple[str, ...]) -> dict[str, list[str]]:
        command = ["-m", "bench", "run", "--suite=cifar10-lt", "--profile=paper", "--seed=0", "--workers=1"]
        command += [f"--runs={work / 'runs'}", *changes, *(f"--attack={attack}" for attack in attacks)]
        if rehearse:  # On ResNet-18, AutoAttack takes minutes of a CPU for each example that survives.
            command += ["--set=model=mlp", "--set=attack_eps=0.5"]
        return {f"{name}-{method}": [*command, f"--method={method}"] for method in METHODS}

    # Other test files import packages that the GPU's machine need not have.
    files = [str(path) for path in ROOT.glob("tests/*/test_*.py") if "mark.cuda" in path.read_text("utf-8")]
    selection = ["-k", "stand-in and planted"] if rehearse else ["-m", "cuda", "-n", "4"]
    return [
        Step("tests", {"tests": ["-m", "pytest", "-q", "--tb=short", *selection, *sorted(files)]}, 120),
        measurement("round", 90),
        measurement("graph", 45),
        Step("train", runs("train", CHEAP_ATTACKS)),
        measurement("aa-speed", 120, needs_weights=True),
        Step("aa", runs("aa", (*CHEAP_ATTACKS, "aa")), needs_weights=True),
        measurement("compile", 240),
    ]


def run_step(step: Step, work: Path, environment: dict[str, str], seconds: float) -> str:
    """Returns the step's status. `bench run` saves every round and shard, so stopping it loses little."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        processes = []
        for name, arguments in step.commands.items():
            log = stack.enter_context((work / f"{name}.log").open("a"))
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=work)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        try:
            codes = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        except subprocess.TimeoutExpired:
            return "unfinished" if step.limit is None else "timed out"
    return "failed" if any(codes) else "done"


def print_logs(step: Step, work: Path) -> None:
    for name in step.commands:
        lines = (work / f"{name}.log").read_text("utf-8", errors="replace").splitlines()
        print(f"--- {name}", *lines[-_LOG_LINES:], sep="\n", flush=True)


def print_summary(steps: list[Step], report: Report, work: Path) -> None:
    print("--- so far")
    for step in steps:
        print(
            f"{step.name}: {report.status.get(step.name, 'to do')}, {report.seconds.get(step.name, 0):.0f} s"
        )
    for run in sorted(work.glob("runs/*/*/")):
        rounds = [int(path.stem.removeprefix("round-")) for path in run.glob("round-*.safetensors")]
        scores = [json.loads(path.read_bytes())["scores"] for path in run.glob("record-*.json")]
        print(f"{run.name}: the last saved round is {max(rounds, default='none')}.", *scores)


def carry_on(options: argparse.Namespace) -> int:
    """Runs as many steps as fit into this call, and returns the exit status."""
    deadline = time.monotonic() + options.seconds
    work = options.work
    report = Report.load(work)
    report.calls += 1
    steps = make_steps(work, options.rehearse)
    if unknown := set(options.steps) - {step.name for step in steps}:
        raise SystemExit(f"There is no step {unknown.pop()}, only {', '.join(step.name for step in steps)}.")
    chosen = [step for step in steps if step.name in options.steps] or steps
    for name in options.steps:
        report.status.pop(name, None)

    def is_open(step: Step) -> bool:
        return report.status.get(step.name, "unfinished") == "unfinished"

    environment = child_environment(options) if any(map(is_open, chosen)) else {}
    for step in filter(is_open, chosen):
        started = time.monotonic()
        if deadline - started < min(step.limit or _SECONDS_TO_START, options.seconds / 2):
            break
        if step.needs_weights and (missing := missing_weights(work)):
            print(f"{step.name} needs {missing[0]}. Restore it, or name the step `train` to train again.")
            report.status[step.name] = "without weights"
            continue
        seconds = min(step.limit or options.seconds, deadline - started)
        result = work / f"{step.name}.json"
        result.unlink(missing_ok=True)
        report.results.pop(step.name, None)
        report.status[step.name] = run_step(step, work, environment, seconds)
        report.seconds[step.name] = report.seconds.get(step.name, 0) + round(time.monotonic() - started, 1)
        if result.exists():
            report.results[step.name] = json.loads(result.read_bytes())
        print_logs(step, work)
        hand_back(work, options.out, report, options.max_mib)
        if is_open(step):
            break

    waiting = hand_back(work, options.out, report, options.max_mib)
    print_summary(steps, report, work)
    for path in waiting:
        print(f"The next call hands back {path.relative_to(work)}.")
    if waiting or any(map(is_open, chosen)):
        return RUN_AGAIN
    return 0 if all(report.status[step.name] == "done" for step in chosen) else 1


def child_environment(options: argparse.Namespace) -> dict[str, str]:
    paths = [str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"OMP_NUM_THREADS": "4", **os.environ, "PYTHONUNBUFFERED": "1"}
    if options.packed:
        paths.insert(0, str(install(options.packed.resolve(), options.work)))
        environment |= {"BENCH_DATA": str(options.packed / "data"), "HF_HUB_OFFLINE": "1"}
    if environment.get("BENCH_DATA"):
        environment["BENCH_DATA"] = str(Path(environment["BENCH_DATA"]).expanduser().resolve())
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    if options.rehearse:
        return environment | {"CUDA_VISIBLE_DEVICES": ""}
    if subprocess.run([sys.executable, "-c", "import torch; torch.cuda.init()"], check=False).returncode:
        raise SystemExit("torch finds no GPU. To try the steps on the CPU, add --rehearse.")
    return environment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help="Run only these steps, even if they have run before.")
    parser.add_argument("--out", type=Path, help="Receives the results after every step.")
    parser.add_argument("--work", type=Path, help="Holds the runs. Default: runs/gpu, or runs/gpu-rehearsal.")
    parser.add_argument("--seconds", type=float, default=540, help="The time that this call may take.")
    parser.add_argument("--max-mib", type=int, default=64, help="The most that one call writes to --out.")
    parser.add_argument("--rehearse", action="store_true", help="Run every step on the CPU, at a tiny size.")
    parser.add_argument("--restore", type=Path, help="First unpack what earlier calls wrote to --out.")
    parser.add_argument("--pack", type=Path, help="Only write data and wheels for an offline machine here.")
    parser.add_argument("--python", default="3.12", help="With --pack, the offline machine's Python version.")
    parser.add_argument("--packed", type=Path, help="Install from, and read the data in, what --pack wrote.")
    options = parser.parse_args()
    if options.pack:
        pack(options.pack, options.python)
        return 0
    if not (options.out or options.restore):
        parser.error("give --out, --restore or --pack")
    options.work = (
        options.work or ROOT / "runs" / ("gpu-rehearsal" if options.rehearse else "gpu")
    ).resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.restore:
        restore(options.restore, options.work)
    return carry_on(options) if options.out else 0


if __name__ == "__main__":
    sys.exit(main())
