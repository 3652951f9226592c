"""Finding the splits, the classes and the image files in a folder."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError
from bench.loading.image_files import is_image_name
from bench.loading.splits import TEST_NAMES, TRAIN_NAMES, role, train_and_test, unused_note

_LAYOUT = (
    "Put the images in a folder for each class, optionally under train/ and test/, "
    "or list them in a metadata.csv."
)


def find_images(root: Path) -> tuple[dict[Path, list[Path]], tuple[str, ...]]:
    """Each split's folder with its image files, the training split first, and a note on all other files."""
    files = list(_files(root, ()))
    images = [file for file in files if is_image_name(file.name)]
    if not images:
        return {}, ()
    splits = {home: _in_classes(home, files) for home in _split_folders(root, images)}
    _refuse_a_split_without_classes(splits)
    used = {file for split in splits.values() for file in split}
    return splits, unused_note([str(file.relative_to(root)) for file in files if file not in used])


def _refuse_a_split_without_classes(splits: dict[Path, list[Path]]) -> None:
    """Such as Tiny ImageNet's val/images, whose labels are in a text file."""
    classes = {home: {class_of(file, home) for file in files} for home, files in splits.items()}
    training = next(iter(classes.values()))
    for home, names in classes.items():
        if len(names) == 1 and min(names).casefold() not in map(str.casefold, training):
            raise BenchError(
                f"All images of {home} are in '{min(names)}', which is none of the classes. {_LAYOUT}"
            )


def class_of(file: Path, home: Path) -> str:
    return file.parts[len(home.parts)]


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The visible files in sorted order. Links are followed, as torchvision's ImageFolder follows them."""
    real = folder.resolve()
    if real in above:
        raise BenchError(f"{folder} is a link to a folder that holds it.")
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise BenchError(f"Cannot read {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from _files(entry, (*above, real))
        elif entry.is_symlink() and not entry.exists():
            raise BenchError(f"{entry} is a link to {entry.readlink()}, which does not exist.")
        else:
            yield entry


def _below(home: Path, files: list[Path]) -> dict[Path, tuple[str, ...]]:
    """The files under `home`, each with the names of the folders in between."""
    depth = len(home.parts)
    return {file: file.parts[depth:-1] for file in files if file.parts[:depth] == home.parts}


def _unwrapped(folder: Path, images: list[Path]) -> Path:
    """Unpacking an archive often gives seg_train/seg_train/CLASS."""
    name = folder.absolute().name
    if all(len(between) > 1 and between[0] == name for between in _below(folder, images).values()):
        return folder / name
    return folder


def _split_folders(root: Path, images: list[Path]) -> list[Path]:
    root = _unwrapped(root, images)
    paths = {between for between in _below(root, images).values() if between}
    # A class may be called "train", so a split is a folder that holds folders.
    splits = {between[0] for between in paths if between[1:] and role(between[0])}
    if not splits:
        return [root]
    chosen = train_and_test(str(root), splits)
    others = sorted({between[0] for between in paths if not role(between[0])})
    if len(chosen) == 1 and others:
        raise BenchError(
            f"In {root}, '{chosen[0]}' may be a split, or a class like '{others[0]}'. If it is a split, name "
            "it as the data. If it is a class, move its images out of their subfolders."
        )
    return [_unwrapped(root / name, images) for name in chosen]


def _in_classes(home: Path, files: list[Path]) -> list[Path]:
    inside = {file: between for file, between in _below(home, files).items() if between}
    images = {file: between for file, between in inside.items() if is_image_name(file.name)}
    classes = {between[0] for between in images.values()}
    if not classes:
        raise BenchError(f"The images of {home} are in no class's folder. {_LAYOUT}")
    for file, between in inside.items():
        if between[0] not in classes:
            raise BenchError(
                f"{home / between[0]} holds no image that Pillow can read, only files such as {file.name}. "
                f"Convert them or, if the folder is not a class, move it out of {home}."
            )
    _refuse_splits_as_classes(home, classes, set(images.values()))
    return list(images)


def _refuse_splits_as_classes(home: Path, classes: set[str], paths: set[tuple[str, ...]]) -> None:
    plain_roles = {role(name) for name in classes if name.lower() in TRAIN_NAMES + TEST_NAMES}
    if len(plain_roles) == 2 or (len(classes) > 1 and all(map(role, classes))):
        raise BenchError(f"The folders of {home} are named as splits, and hold no classes. {_LAYOUT}")
    pairs = {between[:2] for between in paths if between[1:]}
    holders = Counter(inner for _, inner in pairs)
    # One name that all classes share, as in Tiny ImageNet's CLASS/images, cannot be the class.
    if len(holders) > 1 and max(holders.values()) > 1:
        shared = min(name for name, count in holders.items() if count > 1)
        raise BenchError(
            f"Several folders of {home} hold a folder named '{shared}', so the classes may be the outer "
            f"folders or the inner ones. {_LAYOUT}"
        )
