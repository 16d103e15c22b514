"""Merges recipe files and overrides into one tree of keys, later layers over earlier ones."""

from collections.abc import Callable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import megatron_ext.recipes as recipes
from data_pipeline.errors import InputError

from .model import TransformerConfig
from .recipe import LENGTHS, Recipe
from .section import suggest
from .yaml_files import MAX_DEPTH, parse_yaml
from .yaml_files import Tree as Tree

# In these sections, a layer that sets one of the keys drops the others from the layers below.
ALTERNATIVES = {"train": LENGTHS, "data": ("path", "mixture", "prepare", "testbed")}
# Switching an objective on keeps the settings that a layer below gave it.
SWITCHES = dict.fromkeys(("on", "true", "yes"), "") | dict.fromkeys(("off", "false", "no"))


def shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(recipes.__file__).parent.glob("*/*.yaml"))}


def find(name: str, beside: Path = Path()) -> Path:
    if name in shipped():
        return shipped()[name]
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    raise InputError(f"recipe {name} is neither a file nor a shipped recipe; {suggest(name, list(shipped()))}")


def file_layers(path: Path, read: Callable[[Path], Tree], extended_by: tuple[Path, ...] = ()) -> Iterator[Tree]:
    if path.resolve() in extended_by:
        raise InputError(f"extends: {path} ends up extending itself; remove the loop")
    if len(extended_by) > MAX_DEPTH:
        raise InputError(f"extends: {extended_by[0]} is over the limit of {MAX_DEPTH} recipes that extend each other")
    tree = read(path)
    if (parent := tree.pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise InputError(f"extends: in {path} it must name one recipe")
        yield from file_layers(find(parent, path.parent), read, (*extended_by, path.resolve()))
    if isinstance(plugins := tree.get("plugins"), str | list):
        tree["plugins"] = [str(path.parent / Path(str(file)).expanduser()) for file in _listed(plugins)]
    yield tree


def override_layer(overrides: list[str]) -> Tree:
    tree: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")) or key.count(".") >= MAX_DEPTH:
            raise InputError(f"{override}: an override looks like train.steps=100")
        value: Any = parse_yaml(text, key) if text.startswith(("[", "{")) or text == "null" else text
        if key == "plugins":
            value = _listed(value)
        first, *rest = key.split(".")
        # A swept key stays dotted, so that it does not replace a list of objectives.
        layer = {first: {".".join(rest): value}} if first == "sweep" and is_swept_key(rest) else nested(key, value)
        tree = merge(tree, layer, drop_alternatives=False)
    return tree


def is_swept_key(names: list[str]) -> bool:
    """Say whether the names under `sweep` are a recipe's key. A section under an arm's name changes that arm."""
    if names[:1] == ["objectives"]:
        return len(names) > 2 and names[2] not in Recipe.model_fields
    return bool(names) and names[0] in Recipe.model_fields


def nested(dotted_key: str, value: Any) -> Tree:
    return reduce(lambda inner, name: {name: inner}, reversed(dotted_key.split(".")), value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def merge(below: Tree, above: Tree, section: str = "", drop_alternatives: bool = True) -> Tree:
    merged = dict(below)
    if drop_alternatives:
        given = {key for key, value in above.items() if value}
        if not section and _sets_a_schedule(above):
            merged = without_earlier_lengths(merged)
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


def _sets_a_schedule(layer: Tree) -> bool:
    keys = flatten(layer) | (flatten(teacher) if isinstance(teacher := layer.get("teacher"), dict) else {})
    named = ("branch_from", *(f"train.{key}" for key in LENGTHS))
    return any(key in named or key.startswith("optimizer.") for key in keys)


def without_earlier_lengths(tree: Tree) -> Tree:
    """Drop what a run has recorded of its lengths. If it resumes, its checkpoint gives them back."""
    sections = {name: keys for name in ("train", "teacher") if isinstance(keys := tree.get(name), dict)}
    return tree | {name: {k: v for k, v in keys.items() if k != "earlier_lengths"} for name, keys in sections.items()}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        # Deeper sections stay whole, so that one which appears or goes counts as a change.
        opened = isinstance(value, dict) and prefix in ("", "objectives.")
        flat |= flatten(value, f"{prefix}{key}.") if opened else {prefix + key: value}
    return flat
