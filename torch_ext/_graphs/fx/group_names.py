"""Lets a graph run in another job, where torch's names for the groups mean other groups or none."""

from typing import Any

from torch.fx import GraphModule, Node

from torch_ext._compat.dispatch import schema_of
from torch_ext._compat.functional import FUNCTIONAL_OPS
from torch_ext._compat.groups import add_name, group_named
from torch_ext._graphs.calls import groups
from torch_ext._graphs.fx.ops import OPS

_PREFIX = "myext:"
_ORIGIN = ("nn_module_stack", "stack_trace", "torch_fn")  # torch.export requires these of every node.
_PLACE_OF_GROUP = {
    op: [argument.name for argument in schema_of(op).arguments].index("group_name")
    for op in (*FUNCTIONAL_OPS, OPS.start.default, OPS.start_batch.default, OPS.end_batch.default)
}


def make_portable(module: GraphModule) -> None:
    """Names each group by its members, and starts the graph with an op that finds the group of that name."""
    first = next(node for node in module.graph.nodes if node.op != "placeholder")
    names: dict[str, str] = {}

    def bind(old_name: str, user: Node) -> str:
        group = group_named(old_name)
        ranks, index, *job = groups.describe(group)
        name = f"{_PREFIX}{','.join(map(str, ranks)) or 'world'}#{index}"
        add_name(group, name)  # For passes that look the group up before the graph runs.
        with module.graph.inserting_before(first):
            node = module.graph.call_function(OPS.bind_group.default, (name, ranks or None, index, *job))
        node.meta = {key: user.meta[key] for key in _ORIGIN if key in user.meta} | {"val": None}
        return name

    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    for node in [node for part in parts for node in part.graph.nodes if node.target in _PLACE_OF_GROUP]:
        place = _PLACE_OF_GROUP[node.target]
        old: Any = node.args[place]
        if isinstance(old, str) and not old.startswith(_PREFIX):
            if old not in names:
                names[old] = bind(old, node)
            node.update_arg(place, names[old])
    if names:
        for part in parts:
            part.recompile()
