"""Loads YAML with PyYAML's safe loader, but without the rules of YAML 1.1 that misread settings.

Those rules read `3e-4` as text, `1:30` as 90 and `010` as 8, and let a repeated key hide the first.
"""

import re
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_MAX_VALUES = 50_000  # They are counted with every alias written out.
_NUMBERS = {
    "int": re.compile(r"[-+]?\d+(_\d+)*$"),
    "float": re.compile(
        r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$"
    ),
}


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, max_depth: int) -> None:
        super().__init__(text)
        self._depth_left = max_depth
        self._values = 0
        self._sizes: dict[Any, int] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        number = next((name for name, form in _NUMBERS.items() if form.match(value)), None)
        if number or tag.removeprefix(_TAG) not in ("bool", "null", "merge"):
            return _TAG + (number or "str")
        return tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth_left < 0:
            raise RecursionError
        before = self._values
        aliased = self.check_event(yaml.AliasEvent)
        self._depth_left -= 1
        node = super().compose_node(parent, index)
        self._depth_left += 1
        if aliased and node not in self._sizes:
            raise ValueError("an alias stands inside what it names")
        self._values += self._sizes[node] if aliased else _weight(node)
        if self._values > _MAX_VALUES:
            raise ValueError(f"with its aliases written out it has over {_MAX_VALUES:,} values")
        self._sizes[node] = self._values - before
        if isinstance(node, yaml.MappingNode) and not aliased:
            _check_keys(node)
        return node


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def _weight(node: Any) -> int:
    """Returns how many values a node counts as, which is more than one for a long text."""
    return 1 + len(node.value) // 32 if isinstance(node, yaml.ScalarNode) else 1


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise ValueError(f"{key.value!r} is given twice (line {key.start_mark.line + 1})")
            seen.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"  # A key such as `on` or `n` is a name.


def load(text: str, max_depth: int) -> Any:
    """Parses one YAML document into plain values.

    Raises:
        ValueError: If the text is malformed or too large.
        RecursionError: If it is nested more than `max_depth` levels deep.
    """
    try:
        return _Loader(text, max_depth).get_single_data()
    except yaml.MarkedYAMLError as error:
        cause = " ".join(filter(None, (error.context, error.problem)))
        where = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(cause + where) from None
    except (yaml.YAMLError, TypeError, KeyError, AttributeError, IndexError) as error:
        # The last four come from a tag that does not fit its value, as in `!!bool 3`.
        raise ValueError(str(error).partition("\n")[0]) from None
