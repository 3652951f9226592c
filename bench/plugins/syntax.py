"""A hash of a loaded function's code, which comments, docstrings, annotations and Python's version leave alone."""

import ast
import dis
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType

from bench._util.hashing import digest
from bench.plugins.imports import sources

_IGNORED_FIELDS = {"ctx", "kind", "annotation", "returns", "type_comment", "type_params"}


def hash_of_code(code: CodeType) -> str:
    """It goes by the source only if that still compiles to this code, since the file may have been edited."""
    compiled = _hash_of_bytecode(code)
    return _functions_in(source_of(code.co_filename)).get(compiled, compiled)


@lru_cache(maxsize=256)
def effects_in(source: str | bytes) -> tuple[str, list[str]] | None:
    """A hash of the top-level statements that do more than bind a name, such as a patch, and the names in them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = [each for each in ast.parse(source).body if _has_effects(each)]
    except (SyntaxError, ValueError):
        return None
    names = {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}
    return (digest(_plain(statements)), sorted(names)) if statements else None


def _has_effects(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return any(isinstance(target, ast.Attribute | ast.Subscript) for target in statement.targets)
    if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
        return False
    binds = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.AnnAssign
    return not isinstance(statement, binds) and _plain(statement) is not None


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions within it."""
    for each in _with_nested(code):
        yield from (step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG")


def source_of(file: str) -> str | bytes:
    path = Path(file).resolve()
    if path in sources:
        return sources[path]
    if path.is_file():
        return path.read_bytes()
    return "".join(linecache.getlines(file))  # A notebook's cell.


@lru_cache(maxsize=256)
def _functions_in(source: str | bytes) -> dict[str, str]:
    """From the hash of each function's bytecode to that of its syntax tree."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    nodes = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0] if node.decorator_list else node
            nodes[first.lineno, node.name].append([node.args, node.body])
        elif isinstance(node, ast.Lambda):
            nodes[node.lineno, "<lambda>"].append([node.args, node.body])
    hashes = {}
    for code in _with_nested(module):
        found = nodes[code.co_firstlineno, code.co_name]
        if len(found) == 1:
            hashes[_hash_of_bytecode(code)] = digest(_plain(found[0]))
    return hashes


def _plain(node: object) -> object:
    """Empty fields are left out, as a new Python adds some."""
    if isinstance(node, list):
        return [plain for plain in map(_plain, node) if plain is not None]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return None
    if isinstance(node, ast.Constant):
        return [ascii(node.value)]
    if isinstance(node, ast.JoinedStr):  # Python 3.12 pads some f-strings with empty pieces.
        return [_plain(piece) for piece in node.values if getattr(piece, "value", None) != ""]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {}
    for name, value in ast.iter_fields(node):
        if name not in _IGNORED_FIELDS and value not in (None, []):
            fields[name] = _plain(value)
    return [type(node).__name__, fields]


def _hash_of_bytecode(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_hash_of_bytecode(constant))
        elif isinstance(constant, frozenset):
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    names = [code.co_qualname, code.co_names, code.co_varnames, code.co_freevars]
    return digest(code.co_code.hex(), code.co_exceptiontable.hex(), names, constants)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
