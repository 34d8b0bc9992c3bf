"""The classes that a pickle knows only as those of `__main__`, taken from the script that defines them.

Importing a training script could train again, and overwrite the very file. So only the statements run that the class
depends on.
"""

import __future__

import ast
import dis
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from torch2tfl.errors import ConversionError, one_line, shown_path, some

_FILLING = ("add", "add_argument", "append", "extend", "set_defaults", "update")
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class Scripts:
    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._read: dict[Path, _Script] = {}
        self._used: list[_Script] = []

    def find(self, name: str, pickle: Path) -> Any:
        """A script that has given one class is asked first for the next."""
        head = name.partition(".")[0]
        for scripts in (self._used, *map(self._scripts_in, self._folders)):
            found = [script for script in scripts if head in script.definitions]
            if len({script.definitions[head] for script in found}) > 1:
                files = [shown_path(str(script.path)) for script in found]
                raise ConversionError(
                    f"{pickle} needs {one_line(head)}, which {some(files)} define in different ways.\n"
                    f"Put it in a folder with only the right one, or name that: {files[0]}:{head} --weights {pickle}"
                )
            if found:
                self._used += [] if found[0] in self._used else found[:1]
                return found[0].get(name)
        raise ConversionError(
            f"{pickle} needs {one_line(name)} from the script that saved it. "
            "Put a .py file that defines it beside the file, or in the working folder."
        )

    def _scripts_in(self, folder: Path) -> Iterator["_Script"]:
        for path in sorted(folder.glob("*.py")):
            try:
                self._read[path] = self._read.get(path) or _Script(path)
            except (SyntaxError, ValueError, OSError):  # it cannot be the one that ran
                continue
            yield self._read[path]


class _Script:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting = list(_top_level(ast.parse(path.read_bytes()).body))
        self._module = ModuleType(f"_script_{path.stem}")
        self._module.__file__ = str(path)
        named = (one for one in self._waiting if isinstance(one, ast.ClassDef | ast.FunctionDef))
        self.definitions = {one.name: ast.dump(one) for one in named}

    def get(self, name: str) -> Any:
        sys.modules[self._module.__name__] = self._module
        steps = {statement: _Step(statement, self.path) for statement in self._waiting}
        needed = {name.partition(".")[0], "*"}
        chosen: set[ast.stmt] = set()
        while more := {statement for statement, step in steps.items() if step.writes & needed} - chosen:
            chosen |= more
            needed = needed.union(*(steps[statement].reads for statement in more))
        self._waiting = [statement for statement in steps if statement not in chosen]
        for statement, step in steps.items():
            if statement in chosen:
                exec(step.code, vars(self._module))
        return operator.attrgetter(name)(self._module)


class _Step:
    """One statement, with the global names that it reads and writes. `*` stands for what any code may rely on."""

    def __init__(self, statement: ast.stmt, path: Path) -> None:
        self.code = compile(ast.Module([statement], []), str(path), "exec", _LAZY_ANNOTATIONS, dont_inherit=True)
        self.reads = set(_reads(self.code))
        self.writes = {step.argval for step in dis.get_instructions(self.code) if step.opname == "STORE_NAME"}
        text = ast.unparse(statement)
        if isinstance(statement, ast.ImportFrom | ast.Expr) and (text.endswith(" *") or text.startswith("sys.path.")):
            self.writes.add("*")
        elif isinstance(statement, ast.Assign | ast.Expr) and (changed := _changed(statement)):
            self.writes.add(changed)


def _changed(statement: ast.Assign | ast.Expr) -> str:
    """The variable that a statement fills, as in `config.width = 8` or `parser.add_argument(...)`."""
    node = statement.targets[0] if isinstance(statement, ast.Assign) else statement.value
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _FILLING:
        node = node.func
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _reads(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from _reads(inner) if isinstance(inner, CodeType) else ()


def _top_level(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.body
        else:
            yield statement
