"""Finding a data set: in the `BENCH_DATA` folder first, then on the Hugging Face Hub."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.files import cache_folder

_PROBE_SECONDS = 5


def data_root() -> Path | None:
    root = os.environ.get("BENCH_DATA")
    if root and not Path(root).expanduser().is_dir():
        raise BenchError(f"BENCH_DATA is '{root}', which is not a folder.")
    return Path(root).expanduser() if root else None


def local_folder(name: str) -> Path | None:
    root = data_root()
    return root / name if root and (root / name).is_dir() else None


def load_splits(
    name: str,
    hub_id: str,
    config: str | None = None,
    wanted: Sequence[str] | None = None,
    folder: Path | None = None,
) -> dict[str, Any]:
    """A data set's splits, as `datasets.Dataset`s."""
    folder = folder or local_folder(name)
    if folder is None:
        _require_hub(name, hub_id)
    import datasets

    try:
        splits = (
            datasets.load_dataset(str(folder.resolve()), config if _has_configs(folder) else None)
            if folder
            else datasets.load_dataset(hub_id, config)
        )
    except Exception as error:  # datasets raises many unrelated types for one cause.
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise (
            BenchError(f"Cannot read {folder}: {cause}") if folder else _missing(name, hub_id, cause)
        ) from error
    if folder is None:
        _marker(hub_id).parent.mkdir(parents=True, exist_ok=True)
        _marker(hub_id).touch()
    return {split: table for split, table in splits.items() if wanted is None or split in wanted}


def _has_configs(folder: Path) -> bool:
    """Whether the folder is a whole copy of a Hub repository, whose card lists its configurations."""
    card = folder / "README.md"
    return card.is_file() and b"config_name:" in card.read_bytes()


def _marker(hub_id: str) -> Path:
    return cache_folder() / "downloaded" / hub_id.replace("/", "--")


def _require_hub(name: str, hub_id: str) -> None:
    """Asks once, because `datasets` retries an unreachable Hub for minutes."""
    if _marker(hub_id).exists():
        return
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(hub_id, timeout=_PROBE_SECONDS)
    except Exception as error:  # The HTTP client, and so the types, differ between versions.
        raise _missing(name, hub_id, str(error).strip().split("\n")[0]) from error


def _missing(name: str, hub_id: str, cause: str) -> BenchError:
    return BenchError(
        f"The data set '{name}' is not available. Either set BENCH_DATA to a folder with a '{name}' "
        f"subfolder, or let this machine download '{hub_id}' from the Hugging Face Hub, which failed: {cause}"
    )
