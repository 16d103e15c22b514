"""Turns a tree of keys into a checked `Recipe`, and back. Every error is one line that starts with the key."""

import yaml

from .checks import check_recipe
from .merging import Tree
from .recipe import Recipe
from .section import parse_section


def dump(tree: Tree) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def parse_recipe(tree: Tree) -> Recipe:
    """Check all of a recipe but its objectives' own keys."""
    named = tree.get("objectives") or {}
    if isinstance(named, dict):
        tree = tree | {"objectives": {name: given or {} for name, given in named.items() if given is not None}}
    check_recipe(recipe := parse_section(Recipe, tree))
    return recipe
