"""Keeps a run as it began when a later release adds a key to the recipe."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from ..config.merging import Tree, flatten, merge, nested

# Each key that was added after format 1 and can change a result, with the value that gives the behaviour from before
# it. `*` stands for any objective. A test fails until a new key is listed.
ADDED_KEYS: dict[str, Any] = {
    "objectives.*.backbone_weight": 1.0,
    "objectives.*.backbone_warmup": 0,
    "optimizer.name": "adamw",
    "train.z_loss": 0.0,
}


def added_keys(objectives: Iterable[str]) -> dict[str, Any]:
    """Spell out `ADDED_KEYS` for these objectives."""
    return {
        key.replace("*", name): old for key, old in ADDED_KEYS.items() for name in (objectives if "*" in key else "*")
    }


def is_from_0_3(stored: Tree) -> bool:
    """Say whether 0.3 or earlier stored this recipe. That also dates objectives which it lacks, as a teacher's does."""
    return "name" not in stored["optimizer"]


def earlier_behaviour(stored: Tree, objectives: Iterable[str]) -> Tree:
    """Return the layer under a recipe that sets each added key as the stored run has it, if that is the old way."""
    values = flatten(stored)
    added = added_keys([name for name in objectives if name in stored.get("objectives", {}) or is_from_0_3(stored)])
    return reduce(merge, (nested(key, old) for key, old in added.items() if values.get(key, old) == old), {})


def without_earlier_behaviour(settings: Tree, whole: Tree) -> Tree:
    """Return a teacher's `settings` with each added key only if `whole` has a new value, so that old names hold."""
    for key, old in added_keys(()).items():
        section, name = key.split(".")
        kept = {each: value for each, value in settings.pop(section, {}).items() if each != name}
        if kept := kept | ({name: whole[section][name]} if whole[section][name] != old else {}):
            settings[section] = kept
    return settings
