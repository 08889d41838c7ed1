"""How far a template may count messages, read from its syntax."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from jinja2 import nodes

_MOST_ROUNDS = 64
_FAR = _MOST_ROUNDS + 1
# These make a far number out of near ones.
_SCALES = (nodes.Mul, nodes.Div, nodes.FloorDiv, nodes.Pow)
# These print their parts, or ask only whether they are true.
_PRINT_OR_TEST = (nodes.Output, nodes.Concat, nodes.If, nodes.And, nodes.Or, nodes.Not)


@lru_cache(16)
def rounds(syntax: nodes.Template) -> int:
    """Conversations are probed to a little past the largest number that may count messages."""
    numbers = sorted({min(_number(node), _MOST_ROUNDS) for node in _walk(syntax)}, reverse=True)
    return next((n for n in numbers if _meets_messages(syntax, n, set())), 0) + 3


def counts_far(syntax: nodes.Template, options: Mapping[str, object]) -> bool:
    """The template may count to a number that the probes are not long enough to reach."""
    given = {name for name, value in options.items() if not isinstance(value, str | bool | None)}
    return _meets_messages(syntax, _FAR, given)


def _meets_messages(syntax: nodes.Template, least: int, given: set[str]) -> bool:
    """Whether a number from `least` up, or a `given` variable, can meet the messages.

    It cannot if all that is worked out from it is worked out without them, as a date or a
    budget is, and is then only printed or tested. That comes out the same in every render.
    """

    def has_large(node: nodes.Node) -> bool:
        return any(_number(part) >= least for part in _walk(node))

    varying = _spread(syntax.body, {"messages"}, _names)
    fixed = [statement for statement in syntax.body if not _names(statement) & varying]
    far = _spread(fixed, given.union(*map(_assigned, filter(has_large, fixed))), _values)

    def meets(node: nodes.Node) -> bool:
        if not _names(node) & varying:
            return False
        if isinstance(node, _PRINT_OR_TEST):
            return any(map(meets, node.iter_child_nodes()))
        if isinstance(node, nodes.For):
            return is_far(node.iter) or any(map(meets, node.iter_child_nodes()))
        return is_far(node)

    def is_far(node: nodes.Node) -> bool:
        return has_large(node) or bool(_names(node) & far)

    return any(map(meets, syntax.body))


def _spread(
    statements: list[nodes.Node], names: set[str], reads: Callable[[nodes.Node], set[str]]
) -> set[str]:
    """`names`, and all that is assigned by a statement that reads one of them, and so on."""
    more = names.union(*(_assigned(one) for one in statements if reads(one) & names))
    return names if more == names else _spread(statements, more, reads)


def _names(node: nodes.Node) -> set[str]:
    return _assigned(node) | {n.name for n in _walk(node) if isinstance(n, nodes.Name)}


def _values(node: nodes.Node) -> set[str]:
    """The names whose value it may pass on. A comparison passes on only true or false,
    unless it is in a macro, which may be given a count to compare."""
    if isinstance(node, nodes.Name | nodes.Macro):
        return _names(node)
    parts = () if isinstance(node, nodes.Compare | nodes.Test) else node.iter_child_nodes()
    return set[str]().union(*map(_values, parts))


def _assigned(node: nodes.Node) -> set[str]:
    names = set()
    for part in _walk(node):
        stored = isinstance(part, nodes.Name) and part.ctx != "load"
        if stored or isinstance(part, nodes.NSRef | nodes.Macro):
            names.add(part.name)  # type: ignore[attr-defined]
        elif isinstance(part, nodes.For):
            names.add("loop")
    return names


def _number(node: nodes.Node) -> int:
    """How far it can make a template count."""
    if isinstance(node, nodes.Const) and type(node.value) in (int, float):
        return node.value if isinstance(node.value, int) else _FAR
    if isinstance(node, nodes.Add):
        return _number(node.left) + _number(node.right)
    from_text = isinstance(node, nodes.Filter) and node.name in ("int", "float")
    return _FAR if from_text or isinstance(node, _SCALES) else 0


def _walk(node: nodes.Node) -> Iterator[nodes.Node]:
    yield node
    yield from node.find_all(nodes.Node)
