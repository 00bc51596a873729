"""PyYAML's safe loader, without the rules of YAML 1.1 that misread settings.

Those take `3e-4` for text, `1:30` for 90 and `010` for 8, and let a later key hide an earlier one.
"""

import re
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_MAX_VALUES = 50_000  # with every alias written out
_NUMBERS = {
    "int": re.compile(r"[-+]?\d+(_\d+)*$"),
    "float": re.compile(
        r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$"
    ),
}


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, most_depth: int) -> None:
        super().__init__(text)
        self._depth_left, self._values = most_depth, 0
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
        before, aliased = self._values, self.check_event(yaml.AliasEvent)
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
    """A long text counts as several values."""
    return 1 + len(node.value) // 32 if isinstance(node, yaml.ScalarNode) else 1


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise ValueError(f"{key.value!r} is given twice (line {key.start_mark.line + 1})")
            seen.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"  # a key such as `on` or `n` is a name


def load(text: str, most_depth: int) -> Any:
    """Raises `ValueError`, or `RecursionError` below `most_depth` levels."""
    try:
        return _Loader(text, most_depth).get_single_data()
    except yaml.MarkedYAMLError as error:
        cause = " ".join(filter(None, (error.context, error.problem)))
        where = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(cause + where) from None
    except (yaml.YAMLError, TypeError, KeyError, AttributeError, IndexError) as error:
        # The last four come of a tag that does not fit its value, as in `!!bool 3`.
        raise ValueError(str(error).partition("\n")[0]) from None
