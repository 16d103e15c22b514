"""Expands a study's `sweep` section into a name and changes to the recipe for each run."""

import json
import re
from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from data_pipeline.errors import InputError

from ..config.merging import Tree, is_swept_key, merge, nested
from ..config.recipe import Recipe
from ..config.section import Count, Section, Size, parse_section, suggest
from ..objectives.registry import Registry

MAX_RUNS = 10_000
PLAIN = "ntp"  # the name for no objective
EQUAL_FLOPS = "equal_flops"  # marks the changes of a run that is to be shortened
Axis = list[tuple[str, Tree]]  # each value's part of a run's name, and its changes to the recipe


class Sweep(Section):
    objectives: Annotated[dict[str, Any], Field(min_length=1)] | None = None  # by name, changes to the recipe
    seeds: list[Count] = []
    unique_tokens: list[Size | None] = []
    equal: Annotated[list[Literal["tokens", "flops"]], Field(min_length=1)] = [
        "tokens"
    ]  # what each arm has as NTP does

    @field_validator("objectives", mode="before")
    @classmethod
    def _named_by_their_objectives(cls, given: Any) -> Any:
        return dict.fromkeys(map(str, given)) if isinstance(given, list) else given

    @field_validator("seeds", "unique_tokens", "equal")
    @classmethod
    def _distinct(cls, values: list[Any]) -> list[Any]:
        if len(set(values)) < len(values):
            raise ValueError("a value is given twice; give each once")
        return values


def points_of(given: Any, base: Recipe) -> dict[str, Tree]:
    """Return each run's changes, by its name."""
    own, keys = _split(given) if isinstance(given, dict) else (given, {})
    sweep, known = parse_section(Sweep, own, "sweep"), [PLAIN, *Registry(list(map(Path, base.plugins))).names]
    variants = [
        (name, _variant(name, changes, list(base.objectives), known))
        for name, changes in (sweep.objectives or {}).items()
    ]
    budgets: Axis = [(f"unique{each or '-all'}", {"data": {"unique_tokens": each}}) for each in sweep.unique_tokens]
    seeds: Axis = [(f"seed{seed}", {"seed": seed}) for seed in sweep.seeds]
    settings = {key: _axis(key, values) for key, values in keys.items()}
    axes = [axis for axis in (variants, *settings.values(), budgets, seeds) if axis]
    if not (axes or "flops" in sweep.equal) or prod(map(len, axes)) * len(sweep.equal) > MAX_RUNS:
        raise InputError(f"sweep: it must make 1 to {MAX_RUNS:,} runs; list objectives, seeds, or a key's values")
    points, unused = dict[str, Tree](), set(settings)
    for arm, variant in variants or [("", {})]:
        merged = merge({"objectives": base.objectives}, variant)["objectives"]
        added = {name for name, keys in merged.items() if keys is not None} - {PLAIN}
        on = added and added | {PLAIN}  # NTP's weight means nothing where it is alone
        # An objective's key is swept only in the arms that have that objective.
        ours = [key for key in settings if not (variants and key.startswith("objectives.")) or key.split(".")[1] in on]
        unused -= set(ours)
        ours = [key for key in ours if on or not key.startswith("teacher.")]
        equal: Axis = [
            (EQUAL_FLOPS, {EQUAL_FLOPS: True}) if each == "flops" else ("", {}) for each in sweep.equal if on
        ]
        its_axes: list[Axis] = [[(arm, variant)], *(settings[key] for key in ours), equal, budgets, seeds]
        for choice in product(*(axis for axis in its_axes if axis)):
            changes: Tree = {}
            for _, layer in choice:
                changes = merge(changes, layer, drop_alternatives=False)
            points["-".join(label for label, _ in choice if label)] = changes
    if unused:
        raise InputError(f"sweep.{min(unused)}: no arm has that objective; add it to sweep.objectives")
    return points


def _split(sweep: Tree) -> tuple[Tree, dict[str, Any]]:
    """Separate the sweep's own axes from the values of the recipe's keys, which may be nested or dotted."""
    own = {key: value for key, value in sweep.items() if key in Sweep.model_fields}
    keys = dict(_dotted({key: value for key, value in sweep.items() if key not in own}))
    if isinstance(arms := own.get("objectives"), dict):
        for name, changes in list(arms.items()):
            if (
                isinstance(changes, dict)
                and changes
                and all(is_swept_key(["objectives", name, key]) for key in changes)
            ):
                keys = dict(_dotted({"objectives": {name: changes}})) | keys
                own["objectives"] = own["objectives"] | {name: None}
    return own, {key: values for key, values in keys.items() if values is not None}


def _dotted(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _axis(key: str, values: Any) -> Axis:
    if (section := key.split(".")[0]) not in Recipe.model_fields or section == "run_dir":
        known = [*Sweep.model_fields, *(each for each in Recipe.model_fields if each != "run_dir")]
        raise InputError(f"sweep.{section}: unknown key; {suggest(section, known)}")
    if not isinstance(values, list) or not values:
        raise InputError(f"sweep.{key}: it should be a list of values, such as [1e-3, 3e-3]")
    texts = [
        re.sub(r"[^\w.+-]+", "_", each if isinstance(each, str) else json.dumps(each)).strip("_")[-40:]
        for each in values
    ]
    if len(set(texts)) < len(texts):
        raise InputError(f"sweep.{key}: two values would give their runs one name; give each once")
    name = key.removeprefix("objectives.")
    return [(f"{name}={text}", nested(key, value)) for text, value in zip(texts, values, strict=True)]


def _variant(name: str, changes: Any, already_on: list[str], known: list[str]) -> Tree:
    """Return a variant's changes. The name `a+b` means exactly those objectives, and `ntp-fast` starts from none."""
    key = f"sweep.objectives.{name}"
    if not re.fullmatch(r"\w[^/\0]*", name) or name in ("data", "slurm", "teachers"):
        raise InputError(f"sweep.objectives: {name!r} cannot name a run's folder; rename it")
    if not isinstance(changes := changes or {}, dict) or not isinstance(changes.get("objectives") or {}, dict):
        raise InputError(f"{key}: it holds changes to the recipe, such as `objectives: {{...}}`")
    stem = name.partition("-")[0] if changes else name
    named = {each.strip() for each in stem.split("+")}
    if changes and not named <= set(known):
        return changes
    exact, has_ntp, named = stem == name, PLAIN in named, named - {PLAIN}
    off = [each for each in already_on if (has_ntp if each == PLAIN else exact or not named)]
    switches = dict.fromkeys(off) | dict.fromkeys(named, "")
    changes = changes | {"objectives": switches | merge({}, changes.get("objectives") or {}, "objectives")}
    on = {each for each, keys in changes["objectives"].items() if keys is not None} - {PLAIN}
    if not named <= on or (exact and on != named):
        raise InputError(f"{key}: its objectives would be {' + '.join(sorted(on)) or PLAIN}; rename it")
    return changes
