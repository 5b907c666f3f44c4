"""Makes templates render faster on long conversations, with the same output and the same sandbox.

CPU time to render 200 messages, in ms:

    Template    Neither    quick_getattr    end_idle_loops    Both
    Qwen3           8.6              2.0               8.6     2.0
    GLM-5.3        31.9             12.8              32.1    13.0
    Gemma 4       191.6             37.1              31.5    15.9
"""

from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.runtime import LoopContext

_DICT_ATTRIBUTES = frozenset(dir(dict))

# Attributes that change nothing and reveal only data, so the sandbox always allows them.
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace"}),
    LoopContext: frozenset({"first", "last", "index", "index0"}),
}
_DATA_TYPES = frozenset({str, bool, int, list, dict, type(None)})


def quick_getattr(environment: Any) -> Callable[[Any, str], Any]:
    """A replacement for the sandbox's `a.b`. It skips the checks only where they always pass."""
    checked_getattr = environment.getattr
    undefined = environment.undefined
    namespace = environment.globals["namespace"]

    def lookup(value: Any, name: str) -> Any:
        kind = type(value)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            if name in value:
                return value[name]
            return undefined(obj=value, name=name)
        if name in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(value, name)
        if kind is namespace and name[0] != "_":
            found = getattr(value, name, undefined)
            if type(found) in _DATA_TYPES:
                return found
        return checked_getattr(value, name)

    return lookup


def end_idle_loops(template: nodes.Template) -> nodes.Template:
    """Add a `break` to each loop whose body does nothing while a flag is set.

    Nothing can clear that flag, so the loop is over. Templates use such loops to search the conversation
    once for each message, which takes quadratic time without the `break`.
    """
    for loop in template.find_all(nodes.For):
        if len(loop.body) != 1 or loop.else_ or loop.test or not isinstance(loop.target, nodes.Name):
            continue
        branch = loop.body[0]
        if not isinstance(branch, nodes.If):
            continue

        loop_variables = ("loop", loop.target.name)
        if _is_flag(branch.test, loop_variables):
            # {% if ns.found %}{% else %}...{% endif %}
            if not branch.body:
                branch.body = [nodes.Break(lineno=branch.lineno)]
        elif isinstance(branch.test, nodes.Not) and _is_flag(branch.test.node, loop_variables):
            # {% if not ns.found %}...{% endif %}
            has_other_branches = branch.elif_ or branch.else_
            if not has_other_branches:
                branch.else_ = [nodes.Break(lineno=branch.lineno)]
    return template


def _is_flag(test: nodes.Node, loop_variables: tuple[str, ...]) -> bool:
    """Whether the test is `a.b`, where `a` is the same in every iteration."""
    if not isinstance(test, nodes.Getattr) or not isinstance(test.node, nodes.Name):
        return False
    return test.node.name not in loop_variables
