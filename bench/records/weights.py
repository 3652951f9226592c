"""Where a record's weights are: in its run, beside its entry, or at a URL. Nothing here imports torch."""

import re
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from bench._util.files import atomic, cache_folder, slug, write_atomically
from bench._util.hashing import digest_file
from bench.errors import BenchError
from bench.records.record import Record

MAX_STORED_BYTES = 2_000_000
"""A checkpoint under this size lies beside its entry."""

_RUN_CHECKPOINTS = ("checkpoint", "best")
_TRAINING_MARKER = "trained.json"
_TIMEOUT_SECONDS = 60


def is_link(text: str) -> bool:
    return re.fullmatch(r"https?://\S+", text) is not None


def is_run(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in _RUN_CHECKPOINTS)


def entry_folder(entry: Path) -> Path:
    """The folder ENTRY/ next to ENTRY.json."""
    return entry.with_suffix("")


def has_stored_weights(entry: Path) -> bool:
    return any(entry_folder(entry).glob("*.safetensors"))


def weights_beside(record_path: Path) -> Path | None:
    """The entry's folder or the run's folder, whichever this record has."""
    if has_stored_weights(record_path):
        return entry_folder(record_path)
    if is_run(record_path.parent):
        return record_path.parent
    return None


def find_weights(record: Record, place: Path) -> Path:
    """The file that has the record's hash. `place` is that file, a checkpoint's folder or a run's folder."""
    try:
        candidates = [place] if place.is_file() else _weights_files(place)
        for file in candidates:
            if digest_file(file) == record.weights_hash:
                return file
    except OSError as error:
        raise BenchError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not candidates:
        raise BenchError(f"{place} is not a checkpoint: it holds no weights.")
    names = " or ".join(map(str, candidates))
    raise BenchError(f"The hash of {names} is not the record's: these are other weights, or damaged ones.")


def checkpoint_files(weights: Path) -> list[Path]:
    """The weights and what describes them, such as an adapter's configuration."""
    descriptions = [file for file in _visible_files(weights.parent) if file.suffix == ".json"]
    return [weights, *(file for file in descriptions if file.name != _TRAINING_MARKER)]


def store_weights(entry: Path, files: list[Path]) -> None:
    """Makes the entry's folder hold just these files. With none, there is no folder."""
    folder = entry_folder(entry)
    try:
        for file in files:
            write_atomically(folder / file.name, file.read_bytes())
        if not folder.is_dir():
            return
        wanted = {file.name for file in files}
        for file in folder.iterdir():
            if file.name not in wanted:
                file.unlink()
        if not wanted:
            folder.rmdir()
    except OSError as error:
        raise BenchError(f"Cannot store the weights in {folder}: {error}") from error


def download_weights(record: Record) -> Path:
    """The file at the record's URL. It is fetched once, and kept in the cache only if it has the record's hash."""
    url = record.weights_url or ""
    if not is_link(url):
        raise BenchError(f"The record's weights_url must start with https://, but is '{url}'.")
    path = cache_folder() / "weights" / f"{slug(record.weights_hash)}.safetensors"
    if path.is_file() and digest_file(path) == record.weights_hash:
        return path
    with atomic(path) as scratch:
        _download(url, scratch)
        if digest_file(scratch) != record.weights_hash:
            raise BenchError(
                f"The file at {url} does not have the record's hash: it holds other weights, "
                "or is a web page and not the file itself."
            )
    return path


def _download(url: str, path: Path) -> None:
    with path.open("wb") as file:
        try:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise HTTPException(f"the connection closed {response.length} bytes before the end")
        except (OSError, HTTPException, ValueError) as error:
            raise BenchError(
                f"Cannot download the weights from {url}: {error}. "
                "Try again, or fetch the file yourself and pass it as --checkpoint."
            ) from error


def _weights_files(folder: Path) -> list[Path]:
    """A record may name a run's last checkpoint or its best, so either folder leads to both."""
    if not folder.is_dir():
        raise BenchError(f"There is no checkpoint at {folder}.")
    run = folder.parent if folder.name in _RUN_CHECKPOINTS else folder
    folders = [run / name for name in _RUN_CHECKPOINTS if (run / name).is_dir()] or [folder]
    return [file for each in folders for file in _visible_files(each) if file.suffix != ".json"]


def _visible_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
