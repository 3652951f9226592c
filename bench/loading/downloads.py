"""Single data files that are published outside the Hub."""

import hashlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from bench._util.files import cache_folder, write_atomically
from bench._util.hashing import digest_file
from bench.errors import BenchError
from bench.loading.hub_data import local_folder

_TIMEOUT_SECONDS = 20
_MAX_BYTES = 64 << 20


def data_file(name: str, url: str, sha256: str) -> Path:
    """The file that `url` names: from the subfolder `name` of `BENCH_DATA`, or downloaded and checked."""
    file = url.rpartition("/")[2]
    if (folder := local_folder(name)) and (folder / file).is_file():
        return folder / file
    path = cache_folder() / name / file
    if path.is_file() and digest_file(path) == sha256:
        return path
    advice = f"Put a copy in the '{name}' subfolder of the folder that BENCH_DATA names."
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_BYTES)
    except (OSError, HTTPException) as error:
        raise BenchError(f"Cannot download {url}: {error}. {advice}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise BenchError(f"{url} is not the file that was published: its SHA-256 is not {sha256}. {advice}")
    write_atomically(path, content)
    return path
