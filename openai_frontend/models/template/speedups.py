"""Makes templates render faster on long conversations, with the same output and the same sandbox."""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.runtime import LoopContext

_DICT_ATTRIBUTES = frozenset(dir(dict))
_READING_METHODS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace"}),
    LoopContext: frozenset({"first", "last", "index", "index0"}),
}
_DATA = frozenset({str, bool, int, list, dict, type(None)})


def quick_getattr(environment: Any) -> Callable[[Any, str], Any]:
    """The sandbox's `a.b`, which is half the cost of rendering, without checks on what it always allows."""
    checked_getattr, undefined = environment.getattr, environment.undefined
    namespace = environment.globals["namespace"]

    def lookup(value: Any, name: str) -> Any:
        kind = type(value)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return value[name] if name in value else undefined(obj=value, name=name)
        if name in _READING_METHODS.get(kind, ()):
            return getattr(value, name)
        if kind is namespace and name[0] != "_":
            found = getattr(value, name, undefined)
            if type(found) in _DATA:
                return found
        return checked_getattr(value, name)

    return lookup


def end_idle_loops(template: nodes.Template) -> nodes.Template:
    """Put a `break` in searches written without one, which scan the whole conversation for each message.

    If a loop's body does nothing while a flag is set, nothing can clear the flag, so the loop is over.
    """
    for loop in template.find_all(nodes.For):
        if len(loop.body) != 1 or loop.else_ or loop.test or not isinstance(loop.target, nodes.Name):
            continue
        branch, varying = loop.body[0], ("loop", loop.target.name)
        if not isinstance(branch, nodes.If):
            continue
        if _is_flag(branch.test, varying) and not branch.body:
            branch.body = [nodes.Break(lineno=branch.lineno)]
        elif isinstance(branch.test, nodes.Not) and _is_flag(branch.test.node, varying) and not branch.elif_:
            branch.else_ = branch.else_ or [nodes.Break(lineno=branch.lineno)]
    return template


def _is_flag(test: nodes.Node, varying: tuple[str, ...]) -> bool:
    return (
        isinstance(test, nodes.Getattr)
        and isinstance(test.node, nodes.Name)
        and test.node.name not in varying
    )
