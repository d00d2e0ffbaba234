"""The package's Python modules as syntax trees."""

import ast
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "torch_ext"


def python_modules():
    """Yields each module's path within the package, and its tree."""
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE), ast.parse(path.read_text())


def imports_in(path, tree):
    """Yields the line, the full dotted name and the local name of everything that a module imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name, alias.asname or alias.name
        elif isinstance(node, ast.ImportFrom):
            package = ("torch_ext", *path.parts)[: -node.level] if node.level else ()
            for alias in node.names:
                name = ".".join(filter(None, [*package, node.module, alias.name]))
                yield node.lineno, name, alias.asname or alias.name
