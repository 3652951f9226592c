"""Suites: TOML files of settings, with a section per profile."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from bench.errors import BenchError, invalid, unknown
from bench.settings import TUNABLE, Settings

PROFILES = ("smoke", "small", "paper")
_FOLDER = Path(__file__).parent
_SMOKE = {"rounds": 2, "train_size": 256, "test_size": 20, "track_size": 20, "min_client_size": 1}
_FILE_OR_PATH = re.compile(r"^[.~]|\.py:|\.(npz|csv|tsv|txt|jsonl?|ndjson|parquet|pt)$", re.IGNORECASE)
_PATH_KEYS = ("data", "test_data", "model")


class _Header(BaseModel):
    """The keys of a suite file that are not settings."""

    description: str = ""
    methods: tuple[str, ...] = Field(("fedavg", "fat"), min_length=1)
    seeds: tuple[int, ...] = Field((0,), min_length=1)
    assumptions: dict[str, str] = {}
    defences: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Suite:
    """One profile of a suite."""

    name: str
    profile: str
    header: _Header
    values: Mapping[str, Any]

    def settings(self, method: str | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
        """The settings of `method`, with what the suite tunes for it, then `overrides`."""
        tuned = {key: value for key, value in self._section(method).items() if key in TUNABLE}
        values = {**self.values, **tuned, **(overrides or {})}
        for key in values.keys() - Settings.model_fields.keys():
            raise unknown("setting", key, [*Settings.model_fields, *_Header.model_fields])
        if isinstance(values.get("attacks"), str):
            values["attacks"] = [name.strip() for name in values["attacks"].strip("[]").split(",")]
        for key, value in values.items():
            if isinstance(value, bool) and Settings.model_fields[key].annotation is not bool:
                raise BenchError(f"Suite '{self.name}': {key} = {value}: this is not a switch")
        try:
            settings = Settings.model_validate({key: _none_as_null(value) for key, value in values.items()})
        except ValidationError as error:
            raise invalid(f"Suite '{self.name}'", error) from None
        settings.refuse_unused(overrides or ())
        return settings

    def hyperparameters(self, method: str) -> dict[str, Any]:
        """The suite's values for the fields of `method`."""
        return {key: value for key, value in self._section(method).items() if key not in TUNABLE}

    def _section(self, method: str | None) -> dict[str, Any]:
        return self.header.defences.get(method or "", {})


def suite_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("[!_]*.toml"))


def suite_name(name_or_file: str) -> str:
    """The name under which a suite's records are kept."""
    return Path(name_or_file).stem if _is_file(name_or_file) else name_or_file


def load_suite(name_or_file: str, profile: str) -> Suite:
    if profile not in PROFILES:
        raise unknown("profile", profile, PROFILES)
    values = _resolve(_locate(name_or_file, Path()), profile, ())
    try:
        header = _Header.model_validate(values)
    except ValidationError as error:
        raise invalid(f"Suite '{name_or_file}'", error) from None
    settings = {key: value for key, value in values.items() if key not in _Header.model_fields}
    return Suite(suite_name(name_or_file), profile, header, settings)


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _locate(name: str, beside: Path) -> Path:
    if _is_file(name):
        return (beside / name).resolve()
    if not (_FOLDER / f"{name}.toml").is_file():
        raise unknown("suite", name, suite_names())
    return _FOLDER / f"{name}.toml"


def _resolve(path: Path, profile: str, children: tuple[Path, ...]) -> dict[str, Any]:
    """Later wins: the parent's profile, this file's top level, this file's profile."""
    if path in children:
        raise BenchError(f"{path} extends itself.")
    values = dict(_read_builtin(path) if path.parent == _FOLDER else _read(path))
    parent = values.pop("extends", None)
    profiles = values.pop("profiles", {})
    if not isinstance(profiles, dict) or not all(isinstance(each, dict) for each in profiles.values()):
        raise BenchError(f"{path}: write each profile as a section, such as [profiles.small].")
    for name in profiles.keys() - PROFILES:
        raise unknown("profile", name, PROFILES)
    if path.parent != _FOLDER:
        values = _anchor_paths(values, path.parent)
        profiles = {name: _anchor_paths(section, path.parent) for name, section in profiles.items()}
    if parent is not None:
        if profile == "smoke":
            values = {key: value for key, value in values.items() if key not in _SMOKE}
        values = _merge(_resolve(_locate(str(parent), path.parent), profile, (*children, path)), values)
    elif profile == "smoke":
        values |= _SMOKE
    return _merge(values, profiles.get(profile, {}))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise BenchError(f"Cannot read the suite file {path}: {error}") from None


_read_builtin = cache(_read)


def _merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _anchor_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A path in a suite file is relative to that file. A bare name is a path if such a folder is there."""
    for key in _PATH_KEYS:
        value = values.get(key)
        if isinstance(value, str) and (_FILE_OR_PATH.search(value) or (folder / value).is_dir()):
            values[key] = str(folder / Path(value).expanduser())
    return values


def _none_as_null(value: object) -> object:
    """TOML has no null, so the word `null` clears an optional setting."""
    return None if value == "null" else value
