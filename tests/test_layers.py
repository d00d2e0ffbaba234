"""Imports point up a list of layers, never down."""

from tests.sources import imports_in, python_modules

PYTHON_LAYERS = (
    "__version__",
    "_compat",
    "_build",
    "_C",
    "inspection",
    "subgroups",
    "_intercept",
    "tracing",
    "analysis",
    "_backend",
    "_register",
    "default_group",
    "_cli",
    "__init__",
    "__main__",
)


def test_python_imports_point_only_up_the_list():
    downward = []
    for path, tree in python_modules():
        allowed = PYTHON_LAYERS[: PYTHON_LAYERS.index(path.parts[0].removesuffix(".py")) + 1]
        for line, name, _ in imports_in(path, tree):
            package, layer, *_ = f"{name}.__init__".split(".")
            if package == "torch_ext" and layer not in allowed:
                downward.append(f"{path}:{line} imports {name}")
    assert downward == []
