"""Merges recipe files and overrides into one tree of keys, later layers over earlier ones."""

import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

import megatron_ext.recipes as recipes
from data_pipeline.errors import InputError

from .model import TransformerConfig
from .section import suggest

Tree = dict[str, Any]
LENGTHS = ("steps", "epochs", "tokens")
# In these sections, a layer that sets one of the keys drops the others from the layers below.
ALTERNATIVES = {"train": LENGTHS, "data": ("path", "mixture", "prepare", "testbed")}
# Switching an objective on keeps the settings that a layer below gave it.
SWITCHES = dict.fromkeys(("on", "true", "yes"), "") | dict.fromkeys(("off", "false", "no"))


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the schema to type: YAML's own guesses make `3e-4` a string and `no` a boolean."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key.value, str) or key.value in seen:
                problem = f"{key.value} is given twice" if isinstance(key.value, str) else "a key must be a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(null|Null|NULL|~)$"), list("nN~"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def _parse(text: str | bytes, where: str, typed: bool = False) -> Any:
    try:
        return yaml.load(text, yaml.SafeLoader if typed else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{where}: not valid YAML: {' '.join(str(error).split())}") from None


def read_yaml(path: Path) -> Any:
    return _parse(path.read_bytes(), str(path))


def read_tree(path: Path, typed: bool = False) -> Tree:
    """Read a recipe's keys. YAML's own types are right only for a file that we wrote."""
    if not isinstance(tree := _parse(path.read_bytes(), str(path), typed), dict):
        raise InputError(f"{path}: a recipe holds keys and values, such as `extends: tiny`")
    return tree


def shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(recipes.__file__).parent.glob("*/*.yaml"))}


def find(name: str, beside: Path = Path()) -> Path:
    if name in shipped():
        return shipped()[name]
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    raise InputError(f"recipe {name} is neither a file nor a shipped recipe; {suggest(name, list(shipped()))}")


def file_layers(path: Path, extended_by: tuple[Path, ...] = ()) -> Iterator[Tree]:
    if path.resolve() in extended_by:
        raise InputError(f"extends: {path} ends up extending itself; remove the loop")
    tree = read_tree(path)
    if (parent := tree.pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise InputError(f"extends: in {path} it must name one recipe")
        yield from file_layers(find(parent, path.parent), (*extended_by, path.resolve()))
    if isinstance(plugins := tree.get("plugins"), str | list):
        tree["plugins"] = [str(path.parent / Path(str(file)).expanduser()) for file in _listed(plugins)]
    yield tree


def override_layer(overrides: list[str]) -> Tree:
    tree: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"{override}: an override looks like train.steps=100")
        value: Any = _parse(text, key) if text.startswith(("[", "{")) or text == "null" else text
        if key == "plugins":
            value = _listed(value)
        tree = merge(tree, nested(key, value), drop_alternatives=False)
    return tree


def nested(dotted_key: str, value: Any) -> Tree:
    return reduce(lambda inner, name: {name: inner}, reversed(dotted_key.split(".")), value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def merge(below: Tree, above: Tree, section: str = "", drop_alternatives: bool = True) -> Tree:
    merged = dict(below)
    if drop_alternatives:
        given = {key for key, value in above.items() if value}
        if given & set(alternatives := ALTERNATIVES.get(section, ())):
            merged = {key: value for key, value in merged.items() if key in above or key not in alternatives}
        if section == "model" and "init_from" in given:  # the imported model brings its own shape
            merged = {key: value for key, value in merged.items() if key not in TransformerConfig.model_fields}
        if section == "parallel" and (above.get("pp", "1") not in (1, "1") or above.get("schedule") == "dualpipev"):
            merged.pop("zero", None)  # a pipeline has only level 1
        if section == "testbed" and above.get("name", merged.get("name")) != merged.get("name"):
            merged = {}
    for key, value in above.items():
        if isinstance(value, str) and section == "objectives":
            value = SWITCHES.get(value.lower(), value)
        if isinstance(merged.get(key), dict) and (isinstance(value, dict) or value == ""):
            value = merge(merged[key], value or {}, key, drop_alternatives)
        elif isinstance(value, dict) and key == "objectives":
            value = merge({}, value, key, drop_alternatives)
        merged[key] = value
    return merged


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        # Deeper sections stay whole, so that one which appears or goes counts as a change.
        opened = isinstance(value, dict) and prefix in ("", "objectives.")
        flat |= flatten(value, f"{prefix}{key}.") if opened else {prefix + key: value}
    return flat
