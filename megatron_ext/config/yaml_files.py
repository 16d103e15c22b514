"""Parses the YAML of recipes, overrides and site files, within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from data_pipeline.errors import InputError

Tree = dict[str, Any]
MAX_BYTES = 4 << 20
MAX_VALUES = 200_000  # with aliases written out
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the schema to type: YAML's own guesses make `3e-4` a string and `no` a boolean."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            is_name = isinstance(key.value, str) and key.tag.endswith((":str", ":merge"))
            if not is_name or key.value in seen:
                problem = f"{key.value} is given twice" if is_name else "a key must be a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(null|Null|NULL|~)$"), list("nN~"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def parse_yaml(text: str | bytes, where: str, typed: bool = False) -> Any:
    try:
        _check_size(yaml.compose(text, _Loader), where)
        return yaml.load(text, yaml.SafeLoader if typed else _Loader)
    except RecursionError:
        raise _too_large(where) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three for a tag such as !!int
        raise InputError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from None


def _check_size(root: yaml.Node | None, where: str) -> None:
    """Count the values before any is built: a few lines of aliases can stand for billions."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            children = [each for pair in node.value for each in pair] if node.id == "mapping" else node.value  # type: ignore[attr-defined]
            if (count := count + len(children)) > MAX_VALUES or depth >= MAX_DEPTH:
                raise _too_large(where)
            pending += [(child, depth + 1) for child in children]


def _too_large(where: str) -> InputError:
    return InputError(
        f"{where}: it is over the limit of {MAX_VALUES:,} values, aliases included, or of {MAX_DEPTH} levels"
    )


def read_yaml(path: Path, typed: bool = False) -> Any:
    with path.open("rb") as file:
        if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise InputError(
                f"{path}: it is over the limit of {MAX_BYTES >> 20} MB for settings; is it the right file?"
            )
    return parse_yaml(text, str(path), typed)


def read_tree(path: Path, typed: bool = False) -> Tree:
    """Read a recipe's keys. YAML's own types are right only for a file that we wrote."""
    if not isinstance(tree := read_yaml(path, typed), dict):
        raise InputError(f"{path}: a recipe holds keys and values, such as `extends: tiny`")
    return tree
