"""Giving each user's file its own helper modules, though two projects may both have a `utils`."""

import builtins
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bench.plugins.libraries import is_library, is_library_file, location

sources: dict[Path, bytes] = {}
"""Each of the users' source files, as it was when it ran."""

_shelf: dict[tuple[str, Path | None], dict[str, ModuleType]] = {}
"""Packages that have made way for a namesake, by their name and place."""
_helper_places: set[Path | None] = set()


class Project:
    """A file's view of the import system. Every import statement in its code, and in its helpers', comes here.

    An installed library comes first, then the project's own folders, and then the rest of `sys.path`. Projects
    that find the same file share its module.
    """

    def __init__(self, folder: Path) -> None:
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._folders = [str(folder)]
        self._added: list[str] = []
        self._path_seen: list[str] = []
        self._displaced: list[tuple[str, Path | None]] = []

    def run(self, module: ModuleType, path: Path) -> None:
        if self._folders[0] not in sys.path:  # pickle, too, may look for a helper.
            sys.path.append(self._folders[0])
            self._added.append(self._folders[0])
        with self._active():
            # Not every import is a statement: `importlib.import_module` goes straight to `sys.modules`.
            for name in [name for name in sys.modules if "." not in name]:
                self._claim(name)
            _Loader(module.__name__, str(path), self).exec_module(module)

    def close(self) -> None:
        for entry in self._added:
            if entry in sys.path:
                sys.path.remove(entry)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if is_library(getattr(sys.modules.get(name.partition(".")[0]), "__dict__", {"__name__": "__main__"})):
            return None
        spec = self._search(name) if path is None else PathFinder.find_spec(name, path)
        if spec is None or not (spec.loader is None or isinstance(spec.loader, SourceFileLoader)):
            return None
        if spec.origin:
            spec.loader = _Loader(name, spec.origin, self)
        elif path is None and not PathFinder.find_spec(name, self._folders):
            return (
                None  # A bare folder elsewhere must not hide what another finder has, as in `pip install -e`.
            )
        else:  # A package without an __init__.py would go on to collect its namesakes' folders.
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
        _helper_places.add(_place_of(spec))
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = ((globals or {}).get("__package__") or "" if level else name).partition(".")[0]
        if top in sys.modules and is_library(vars(sys.modules[top])):
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self._active():
            self._claim(top)
            return builtins.__import__(name, globals, locals, fromlist, level)

    @contextmanager
    def _active(self) -> Iterator[None]:
        if self in sys.meta_path:
            yield
            return
        self._path_seen = list(sys.path)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._note_new_folders()
            while self._displaced:  # The calling program gets its own modules back.
                _put_in_place(*self._displaced.pop())

    def _claim(self, name: str) -> None:
        """Makes `sys.modules[name]` the module that this project would find, or leaves the name free for it."""
        current = getattr(sys.modules.get(name), "__dict__", None)
        if not name or name == "__main__" or (current is not None and is_library(current)):
            return
        spec = self._search(name)
        if spec is None or _place_of(spec) == _place(location(current or {})):
            return
        if current is not None and (place := _place(location(current))) not in _helper_places:
            if not PathFinder.find_spec(name, self._folders):
                return
            self._displaced.append((name, place))
        _put_in_place(name, _place_of(spec))

    def _search(self, name: str) -> ModuleSpec | None:
        """Where a top-level module is, unless it is a library."""
        self._note_new_folders()
        usual = PathFinder.find_spec(name)
        if name in sys.stdlib_module_names or (usual and is_library_file(str(_place_of(usual)))):
            return None
        own = PathFinder.find_spec(name, self._folders)
        is_bare_folder = own is not None and not own.origin
        return usual if own is None or (is_bare_folder and usual and usual.origin) else own

    def _note_new_folders(self) -> None:
        """Those that the project's code has put on `sys.path` are its own."""
        for index, entry in enumerate(sys.path):
            if sys.path.count(entry) > self._path_seen.count(entry):
                self._path_seen.append(entry)
                self._added.append(entry)
                self._folders.insert(0 if index < len(sys.path) / 2 else len(self._folders), entry)


class _Loader(SourceFileLoader):
    """Always compiles the source. Cached bytecode is matched by size and whole seconds, and misses a quick edit."""

    def __init__(self, name: str, path: str, project: Project) -> None:
        super().__init__(name, path)
        self._project = project

    def get_code(self, fullname: str) -> CodeType:
        source = sources[Path(self.path).resolve()] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._project.builtins
        super().exec_module(module)


def modules_within(folders: Iterable[Path], earlier: Container[str]) -> set[Path]:
    """The files of the users' loaded modules in these folders. Those not loaded `earlier` count as helpers now."""
    files = set()
    for name, module in list(sys.modules.items()):
        namespace = getattr(module, "__dict__", {})
        if name == "__main__" or name.startswith("bench_plugin_") or is_library(namespace):
            continue
        file = _place(namespace.get("__file__"))
        if file and any(file.is_relative_to(folder.resolve()) for folder in folders):
            files.add(file)
            if name not in earlier:
                sources.setdefault(file, file.read_bytes())
                _helper_places.add(file)
    return files


def forget_helpers() -> None:
    for name, module in list(sys.modules.items()):
        namespace = getattr(module, "__dict__", {})
        if not is_library(namespace) and _place(location(namespace)) in _helper_places:
            del sys.modules[name]
    for remembered in (sources, _shelf, _helper_places):
        remembered.clear()


def _put_in_place(name: str, place: Path | None) -> None:
    if name in sys.modules:
        family = [each for each in sys.modules if each.partition(".")[0] == name]
        old_place = _place(location(vars(sys.modules[name])))
        _shelf[name, old_place] = {each: sys.modules.pop(each) for each in family}
    sys.modules.update(_shelf.pop((name, place), {}))


def _place_of(spec: ModuleSpec) -> Path | None:
    return _place(spec.origin or next(iter(spec.submodule_search_locations or ()), None))


def _place(text: str | None) -> Path | None:
    return Path(text).resolve() if text else None
