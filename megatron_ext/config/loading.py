"""Loads a checked `Recipe` from a name and overrides. Every error is one line that starts with the key."""

from collections.abc import Sequence
from functools import reduce

import yaml

from .checks import check_recipe
from .merging import Tree, file_layers, find, merge, override_layer
from .recipe import Recipe
from .section import parse_section


def load_tree(name: str, overrides: Sequence[str] = ()) -> Tree:
    path = find(name)
    base: Tree = {"run_dir": f"runs/{path.stem}"}
    return reduce(merge, [*file_layers(path), override_layer(list(overrides))], base)


def to_yaml(recipe: Recipe) -> str:
    """Return the full recipe as YAML that no longer depends on the files that it extended."""
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def parse_recipe(tree: Tree) -> Recipe:
    """Check all of a recipe but its objectives' own keys."""
    named = tree.get("objectives") or {}
    if isinstance(named, dict):
        tree = tree | {"objectives": {name: given or {} for name, given in named.items() if given is not None}}
    check_recipe(recipe := parse_section(Recipe, tree))
    return recipe
