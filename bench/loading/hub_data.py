"""Finding a data set: in the `BENCH_DATA` folder, on the Hugging Face Hub, or in the cache of `datasets`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from bench.errors import BenchError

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
    """A data set's splits, as `datasets.Dataset`s. With `wanted`, no other split is downloaded or read.

    `datasets` cannot find such a part of a data set in its cache while offline, so keep a copy of your own.
    """
    folder = folder or local_folder(name)
    if folder:
        try:
            return _load(str(folder.resolve()), config if _has_configs(folder) else None, wanted)
        except Exception as error:  # datasets raises many unrelated types for one cause.
            raise BenchError(f"Cannot read {folder}: {_first_line(error.__cause__ or error)}") from error
    obstacle = _obstacle_to_hub(hub_id)
    try:
        with _offline() if obstacle else nullcontext():
            return _load(hub_id, config, wanted)
    except Exception as error:
        cause = _first_line(error.__cause__ or error)
        # A ConnectionError means that the cache has nothing. Any other says what is wrong with its copy.
        if obstacle:
            cause = obstacle if isinstance(error, ConnectionError) else f"{obstacle}. In the cache: {cause}"
        raise _missing(name, hub_id, cause) from error


def _load(path: str, config: str | None, wanted: Sequence[str] | None) -> dict[str, Any]:
    import datasets

    if wanted is None:
        return dict(datasets.load_dataset(path, config))
    # Even when asked for one split, datasets fetches them all, such as SVHN's 531,131 extra images.
    builder = datasets.load_dataset_builder(path, config)
    files = builder.config.data_files or {}
    wanted_files = {str(split): list(files[split]) for split in files if split in wanted}
    options = {}
    if 0 < len(wanted_files) < len(files):
        # The check that is turned off expects every split that the data set's card lists.
        options = {
            "data_files": wanted_files,
            "features": builder.info.features,
            "verification_mode": "no_checks",
        }
    splits = datasets.load_dataset(path, config, **options)
    return {split: table for split, table in splits.items() if split in wanted}


def _has_configs(folder: Path) -> bool:
    """Whether the folder is a whole copy of a Hub repository, whose card lists its configurations."""
    card = folder / "README.md"
    return card.is_file() and b"config_name:" in card.read_bytes()


def _obstacle_to_hub(hub_id: str) -> str | None:
    """Asks once, because `datasets` retries an unreachable Hub for minutes."""
    import datasets
    from huggingface_hub import HfApi

    if datasets.config.HF_HUB_OFFLINE:
        return "offline mode is on (HF_HUB_OFFLINE or HF_DATASETS_OFFLINE)"
    try:
        HfApi().dataset_info(hub_id, timeout=_PROBE_SECONDS)
    except Exception as error:  # The HTTP client, and so the types, differ between versions.
        return _first_line(error)
    return None


@contextmanager
def _offline() -> Iterator[None]:
    """Makes `datasets` look in its cache at once."""
    import datasets

    before = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = before


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _missing(name: str, hub_id: str, cause: str) -> BenchError:
    return BenchError(
        f"The data set '{name}' is not available. Either set BENCH_DATA to a folder with a '{name}' "
        f"subfolder, or let this machine download '{hub_id}' from the Hugging Face Hub, which failed: {cause}"
    )
