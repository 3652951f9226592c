"""What gpu.py hands back after each step, in a few files of bounded size, and how to go on from them."""

import io
import json
import shutil
import tarfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

_REPORT = "report.json"
_RECORDS = "records.tar.gz"
_PART_BYTES = 16 * 2**20
_SPARE_BYTES = 2**16  # For the headers of the weights' archive, and the report.


@dataclass
class Report:
    calls: int = 0
    status: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    handed_back: dict[str, int] = field(default_factory=dict)
    """For each version of a file of weights, the call that handed it back."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / _REPORT
        return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def save(self, folder: Path) -> None:
        (folder / _REPORT).write_text(json.dumps(asdict(self), indent=1))


def hand_back(work: Path, out: Path, report: Report, max_mib: int) -> list[Path]:
    """Writes the report, all small files, and as many weights as fit of those that no earlier call has sent.

    Returns the checkpoints that must wait for another call.
    """
    out.mkdir(parents=True, exist_ok=True)
    with tarfile.open(out / _RECORDS, "w:gz") as archive:
        for path in (*work.glob("*.log"), *work.glob("runs/**/*.json"), *work.glob("runs/**/*.log")):
            archive.add(path, path.relative_to(work))
    whole_room = max_mib * 2**20 - (out / _RECORDS).stat().st_size - _SPARE_BYTES

    # This call's earlier parts are replaced, since a later step may have made better things to send.
    report.handed_back = {name: call for name, call in report.handed_back.items() if call != report.calls}
    room = whole_room
    chosen = []
    waiting = []
    for path in _weights_by_priority(work):
        size = path.stat().st_size
        version = f"{path.relative_to(work).as_posix()} at {int(path.stat().st_mtime)}"
        if version in report.handed_back:
            continue
        if size <= room:
            room -= size
            chosen.append(path)
            report.handed_back[version] = report.calls
        elif size > whole_room:
            print(f"{path.relative_to(work)} is too large for --max-mib, and stays behind.")
        elif not path.name.startswith("round-"):
            waiting.append(path)
    _write_parts(chosen, work, out / f"weights-{report.calls:03d}")
    report.save(work)
    report.save(out)
    return waiting


def _weights_by_priority(work: Path) -> list[Path]:
    """The last checkpoints, the best ones, and the newest round of each training that is not finished."""
    paths = sorted(work.glob("runs/*/*/checkpoint/*.safetensors"))
    paths += sorted(work.glob("runs/*/*/best/*.safetensors"))
    for run in sorted(work.glob("runs/*/*/")):
        if not (run / "checkpoint/trained.json").exists():
            paths += sorted(run.glob("round-*.safetensors"))[-1:]
    return paths


def _write_parts(paths: list[Path], work: Path, stem: Path) -> None:
    for old in stem.parent.glob(f"{stem.name}.*"):
        old.unlink()
    if not paths:
        return
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for path in paths:
            archive.add(path, path.relative_to(work))
    for index, start in enumerate(range(0, content.tell(), _PART_BYTES)):
        stem.with_suffix(f".{index:03d}").write_bytes(content.getbuffer()[start : start + _PART_BYTES])


def restore(folder: Path, work: Path) -> None:
    """Unpacks a folder into which the files of all calls were copied, the later over the earlier."""
    if not (folder / _REPORT).exists():
        raise SystemExit(f"{folder} has no {_REPORT}, so gpu.py did not write it.")
    if Report.load(work).calls > Report.load(folder).calls:
        print(f"{work} is further on than {folder}, so nothing is restored.")
        return
    with tarfile.open(folder / _RECORDS) as archive:
        archive.extractall(work, filter="data")
    for stem in sorted({path.stem for path in folder.glob("weights-*")}):
        content = b"".join(part.read_bytes() for part in sorted(folder.glob(f"{stem}.*")))
        try:
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                archive.extractall(work, filter="data")
        except tarfile.ReadError:
            raise SystemExit(f"A part of {folder / stem} is missing or damaged.") from None
    shutil.copyfile(folder / _REPORT, work / _REPORT)


def missing_weights(work: Path) -> list[Path]:
    """The checkpoints that finished trainings had, and that are not here."""
    expected = []
    for marker in work.glob("runs/*/*/checkpoint/trained.json"):
        trained = json.loads(marker.read_bytes())
        expected.append(marker.parent / trained["weights_file"])
        if "best" in trained.get("kept", {}):
            expected.append(marker.parents[1] / "best" / trained["weights_file"])
    return [path for path in expected if not path.exists()]
