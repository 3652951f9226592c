"""Training curves as TensorBoard event files."""

import time
from importlib.util import find_spec
from pathlib import Path

from bench.errors import missing_extra
from bench.records.record import Round

_TAGS = {
    "loss": "train/loss",
    "seconds": "train/seconds",
    "natural": "accuracy/natural",
    "robust": "accuracy/robust",
    "attacked": "accuracy/attacked",
}


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise missing_extra("--tensorboard", "tensorboard")


class Curves:
    """An `on_round` that writes to the run's `tensorboard` folder.

    Round 1 starts the curves afresh, so after a resume each round is there exactly once. It writes in the
    caller's thread, unlike torch's SummaryWriter, so that a full disk is an ordinary error.
    """

    def __init__(self, run_folder: Path) -> None:
        require_tensorboard()
        self._path = run_folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"

    def __call__(self, entry: Round) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        now = time.time()
        events = []
        if entry.round == 1:
            self._path.parent.mkdir(exist_ok=True)
            for stale in self._path.parent.glob("events.out.tfevents.*"):
                stale.unlink()
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            # Tells a TensorBoard that is already open to drop what it has read.
            events.append(Event(wall_time=now, session_log=SessionLog(status=SessionLog.START)))
        events.append(Event(wall_time=now, step=entry.round))
        for name, tag in _TAGS.items():
            if (value := getattr(entry, name)) is not None:
                events[-1].summary.value.add(tag=tag, simple_value=value)
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
