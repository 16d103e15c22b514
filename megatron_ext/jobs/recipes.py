"""Loads a recipe whole: with its pretrained model's shape, its run's history and its objectives' keys."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from data_pipeline.errors import InputError, about

from ..config.loading import parse_recipe
from ..config.merging import Tree, file_layers, find, merge, override_layer
from ..config.model import TransformerConfig
from ..config.recipe import Recipe, not_a_llama, ntp_weight, resolved
from ..config.section import parse_section
from ..runs.directory import RunDirectory, read_recipe_file
from ..runs.migrations import earlier_behaviour


def load_tree(name: str, overrides: Sequence[str] = ()) -> Tree:
    path = find(name)
    base: Tree = {"run_dir": f"runs/{path.stem}"}
    tree = reduce(merge, [*file_layers(path, read_recipe_file), override_layer(list(overrides))], base)
    if isinstance(objectives := tree.get("objectives"), dict) and objectives.get("ntp", "") is None:
        raise InputError("objectives.ntp: it is always measured; to train without it, set objectives.ntp.weight=0")
    return tree


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    tree = load_tree(name, overrides)
    if "sweep" in tree:
        raise InputError(f"sweep: {name} is a study; run it with `foresight study`")
    return from_tree(tree)


def load_base(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Load a recipe, or a study without its sweep."""
    return from_tree(load_tree(name, overrides))


def from_tree(tree: Tree, sibling: RunDirectory | None = None) -> Recipe:
    recipe = check_keys(tree, sibling)
    if not (recipe.objectives or recipe.plugins):
        return recipe
    from ..objectives.registry import chosen_objectives  # only now, since it loads torch

    chosen = chosen_objectives(recipe.objectives, recipe.plugins).items()
    objectives = {name: config.model_dump(mode="json") for name, (_, config) in chosen}
    if recipe.train.z_loss and not ntp_weight(objectives):
        raise InputError("train.z_loss: it is part of NTP, whose weight is 0; remove it")
    if recipe.evaluation.tasks and (reason := not_a_llama(objectives, recipe.model.frozen)):
        raise InputError(f"evaluation.tasks: they need an export, but {reason}; set it to []")
    return recipe.model_copy(update={"objectives": objectives})


def check_keys(tree: Tree, sibling: RunDirectory | None = None) -> Recipe:
    """Return a recipe, or a study's base, with all but its objectives' keys checked. Only an import loads torch."""
    tree = {key: value for key, value in tree.items() if key != "sweep"}
    if isinstance(model := tree.get("model"), dict) and isinstance(source := model.get("init_from"), str) and source:
        tree["model"] = _with_imported_shape(model, source, [tree.get(key) for key in ("run_dir", "branch_from")])
    recipe = parse_recipe(tree)
    if tree.keys() >= Recipe.model_fields.keys():  # we wrote it out in full, as for a job that is still queued
        written = [name for name, keys in recipe.objectives.items() if "schedule" in keys]
        recipe = parse_recipe(tree := merge(earlier_behaviour(tree, written), tree))
    run = RunDirectory(recipe.run_dir)
    parent = RunDirectory.containing(Path(recipe.branch_from)) if recipe.branch_from else None
    # A new seed of a study goes on as its `sibling` began.
    if begun := next((each for each in (run, run.teacher, parent, sibling) if each and each.exists), None):
        return parse_recipe(merge(earlier_behaviour(begun.stored_keys(), recipe.objectives), tree))
    return recipe


def _with_imported_shape(model: Tree, source: str, runs: list[object]) -> Tree:
    from ..checkpoint.pretrained import Pretrained, stand_in  # only now, since it loads torch

    own = stand_in(source, *(each for each in runs if isinstance(each, str)))
    with about("model.init_from"):
        shape = Pretrained.locate(own or source).config().model_dump(mode="json", exclude={"vocab_size"})
    shape |= {key: model[key] for key in ("rope_theta", "rope_scaling") if key in model}  # for a longer context
    shape = parse_section(TransformerConfig, shape, "model").model_dump(mode="json")
    given = {key: model[key] for key in shape if key in model}
    asked = parse_section(TransformerConfig, shape | given, "model").model_dump(mode="json")
    for key, value in shape.items():
        if asked[key] != value:
            raise InputError(f"model.{key}: {source} has {value}, not {asked[key]}; remove the key")
    local = Path(source).expanduser()
    return model | shape | {"init_from": str(resolved(local)) if own or local.exists() else source}
