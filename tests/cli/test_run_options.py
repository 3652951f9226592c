"""What `bench run` refuses, how a run fails, and how workers get their GPUs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import GUARD, numbers
from short_runs import COMMAND, OPTIONS, only, with_options, write

from bench import BenchError, Defence
from bench.runs import cluster
from bench.runs import launch as launching
from bench.runs.cluster import gpu_variables

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_diverged_loss_is_named(cli):
    result = cli(*COMMAND, "--set", "lr=1e30", "--set", "clip_norm=null")
    assert result.returncode == 1
    assert "Training of fedavg diverged" in result.stderr
    assert "Traceback" in only("error-*.log").read_text()
    assert "Traceback" not in result.stderr


def test_a_plugin_that_exits_fails_alone(cli):
    source = (
        "import sys, bench\nclass Quit(bench.Defence):\n    name = 'quit'\n    def setup(*_): sys.exit(0)"
    )
    result = cli(*OPTIONS, "--method", "quit", *COMMAND[len(OPTIONS) :], "--plugin", write("quit.py", source))
    assert result.returncode == 1
    assert "1 of 2 runs failed" in result.stderr
    assert len(numbers("runs")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "fedcar"], "Did you mean 'fedcart'?"),
        (["--attack", "fgms"], "Did you mean 'fgsm'?"),
        (["--suite", "digit-lt"], "Did you mean 'digits-lt'?"),
        (["--table", "fedcart-mian"], "Did you mean 'fedcart-main'?"),
        (["--table", "fedcart-main"], "Unknown suite of fedcart-main 'digits-lt'"),
        (["--set", "round=3"], "Did you mean 'rounds'?"),
        (["--set", "rounds=0"], "rounds = 0"),
        (["--set", "clients=1000"], "Lower clients"),
        (["--runs", "a-file"], "Cannot create a-file"),
        (["--workers", "0"], "--workers must be between 1 and 256"),
        (["--workers", "1000"], "--workers must be between 1 and 256"),
        (["--workers", "2", "--cluster", "tcp://127.0.0.1:1"], "not both"),
        (["--cluster", ""], "such as tcp://HOST:8786"),
        (["--cluster", "127.0.0.1"], "such as tcp://HOST:8786"),
        (["--cluster", "http://127.0.0.1:8787"], "such as tcp://HOST:8786"),
        (["--cluster", "tcp://127.0.0.1:99999"], "such as tcp://HOST:8786"),
    ],
)
def test_bad_options_are_refused_before_training(cli, work, options, message):
    write("a-file", "")
    result = cli(*with_options(COMMAND, *options))
    assert result.returncode == 1
    assert message in result.stderr
    assert not work.rounds


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_a_scheduler_that_is_not_there(cli, monkeypatch, protocol):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{protocol}://127.0.0.1:{closed.getsockname()[1]}"
        assert (
            f"Error: Cannot reach a Dask scheduler at {address}" in cli(*COMMAND, "--cluster", address).stderr
        )


def test_a_plain_address_is_refused_at_once_where_encryption_is_required(cli):
    with dask.config.set({"distributed.comm.require-encryption": True}):
        assert "with tls://" in cli(*COMMAND, "--cluster", "tcp://127.0.0.1:1").stderr


def test_a_single_process_does_not_pay_for_importing_dask():
    check = (
        "import sys, bench.runs.launch; assert not {'dask', 'distributed', 'tensorboard'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_several_gpus_get_a_worker_each(cli, monkeypatch):
    cli(*COMMAND)
    monkeypatch.setattr(launching, "usable_gpus", lambda: 4)
    assert "on 4 workers" in cli(*COMMAND).stderr


SCRIPT = """
    import os

    # What a top-level torch.cuda.is_available() would fix for the life of the process.
    SEEN_ON_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]

    def note():
        with open(f"worker-{os.getpid()}", "w") as file:
            file.write(SEEN_ON_IMPORT)

    if __name__ != "__main__":
        note()
    else:
        from bench.runs import cluster

        cluster.usable_gpus = lambda: 2
        before = dict(os.environ)
        with cluster.LocalWorkers(2).connect() as client:
            client.restart()
            client.wait_for_workers(2)
        assert dict(os.environ) == before
"""


def test_a_worker_has_its_own_gpu_before_it_imports_the_users_script():
    variables = {"CUDA_VISIBLE_DEVICES": "5,7", "PYTHONPATH": str(GUARD)}
    subprocess.run([sys.executable, write("script.py", SCRIPT)], env=os.environ | variables, check=True)
    seen = sorted(path.read_text() for path in Path().glob("worker-*"))
    assert seen == ["5", "5", "7", "7"], "each worker, and again after its restart"


def test_workers_keep_to_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-7a")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in gpu_variables(3, 2)] == ["5", "GPU-7a", "5"]
    assert gpu_variables(2, 0) == [{}, {}]


@given(st.integers(1, 64), st.integers(1, 16))
def test_gpus_are_shared_evenly(workers, gpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        cards = [each["CUDA_VISIBLE_DEVICES"] for each in gpu_variables(workers, gpus)]
    loads = [cards.count(str(card)) for card in range(gpus)]
    assert sum(loads) == workers
    assert max(loads) - min(loads) <= 1


def test_workers_refuse_a_class_from_a_script():
    typed = type("Typed", (Defence,), {"name": "typed", "__module__": "__main__"})
    with pytest.raises(BenchError, match="Put it in a file of its own"):
        launching.launch(suite="digits-lt", profile="small", methods=["typed"], plugins=[typed], workers=2)


def test_the_plan_names_the_classes_and_their_counts(cli):
    balanced = cli(*COMMAND, "--set", "rho=1", "--set", "head_size=9")
    assert "10 classes, with training/test examples: '0' 9/6, '1' 9/6, " in balanced.stderr
