"""Imports a script's libraries once for all ranks. On each they would take seconds, and their own memory."""

import ast
import importlib.util
import itertools
import os
import sys
import threading
from pathlib import Path
from typing import Any

from torch_ext._costs.plan import patching
from torch_ext._costs.plan.launch import DIFFER_BY_RANK

_MOST_STATEMENTS = 255  # Their number is an exit status.


def preload(file: str) -> None:
    """Runs the imports at the top of `file`, up to the first that a rank has to run for itself."""
    try:
        body = ast.parse(Path(file).read_bytes()).body
    except (SyntaxError, ValueError):
        return  # The ranks will say so.
    body = body[1:] if ast.get_docstring(ast.Module(body, [])) else body
    statements = list(itertools.takewhile(_imports_libraries, body[:_MOST_STATEMENTS]))
    if (pid := os.fork()) == 0:  # An import cannot be undone, so a child tries them first.
        _try(statements)
    for statement in statements[: max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))]:
        _run(statement)


def _imports_libraries(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return _is_library(statement.module)
    return isinstance(statement, ast.Import) and all(_is_library(each.name) for each in statement.names)


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in sys.modules:
        return True
    return "-packages" in str(getattr(importlib.util.find_spec(package), "origin", None))


def _run(statement: ast.stmt) -> None:
    exec(compile(ast.Module([statement], []), "<imports>", "exec"), {})


def _try(statements: list[ast.stmt]) -> None:
    """Exits with the number of them that neither ask for the rank, nor start a thread, nor fail."""
    done = 0

    def get_variable(original: Any, environment: Any, name: str) -> Any:
        if name in DIFFER_BY_RANK:
            os._exit(done)
        return original(environment, name)

    try:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        patching.wrap({(type(os.environ), "__getitem__"): get_variable})
        for statement in statements:
            _run(statement)
            if threading.active_count() > 1:
                break
            done += 1
    finally:
        os._exit(done)
