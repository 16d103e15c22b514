"""A recipe's name and overrides -> a checked `Recipe`. Every refusal is one line that starts with the key."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from data_pipeline.errors import InputError

from ..checkpoint.hugging_face import read_config
from ..model.config import Shape
from ..objectives.combined import Chosen
from ..objectives.registry import Registry, RegistryError
from .checks import check_recipe
from .layers import Tree, file_layers, find, merge, override_layer
from .recipe import Recipe
from .section import Section, suggest

Parsed = TypeVar("Parsed", bound=Section)
TEACHER_SECTIONS = ("model", "data", "train", "optimizer", "parallel")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    path = find(name)
    base: Tree = {"run_dir": f"runs/{path.stem}"}
    return from_tree(reduce(merge, [*file_layers(path), override_layer(list(overrides))], base))


def read_resolved(path: Path) -> Recipe:
    """A run's own `recipe.yaml`, which needs neither its plug-ins nor the model that it started from."""
    return _parse(Recipe, next(file_layers(path)))


def from_tree(tree: Tree) -> Recipe:
    tree = dict(tree)
    if isinstance(named := tree.get("objectives") or {}, dict):
        on = {name: given for name, given in named.items() if given not in (None, "off", "false")}
        tree["objectives"] = {name: {} if given in ("", "on", "true") else given for name, given in on.items()}
    if isinstance(model := tree.get("model"), dict) and isinstance(source := model.get("init_from"), str) and source:
        tree["model"] = _with_imported_shape(model, source)
    recipe = _parse(Recipe, tree)
    objectives = {name: config.model_dump(mode="json") for name, (_, config) in chosen_objectives(recipe).items()}
    recipe = recipe.model_copy(update={"objectives": objectives})
    check_recipe(recipe)
    return recipe


def chosen_objectives(recipe: Recipe) -> Chosen:
    chosen = {}
    try:
        registry = Registry([Path(file) for file in recipe.plugins])
        for name, given in recipe.objectives.items():
            if name not in registry.names:
                raise InputError(f"objectives.{name}: unknown objective; {suggest(name, registry.names)}")
            chosen[name] = (registry[name], _parse(registry[name].Config, given, "objectives", name))
    except RegistryError as error:
        raise InputError(f"plugins: {error}") from None
    return chosen


def needs_teacher(recipe: Recipe) -> bool:
    return any("teacher" in kind.reads for kind, _ in chosen_objectives(recipe).values())


def teacher_recipe(student: Recipe) -> Recipe:
    """Stage 1: the student's recipe with NTP alone, from scratch, right to left, on the same ranks."""
    tree = student.model_dump(mode="json", exclude={"teacher", "objectives", "plugins"})
    tree["model"] |= {"init_from": None, "frozen": False}
    tree = merge(tree, {section: getattr(student.teacher, section) for section in TEACHER_SECTIONS})
    tree["run_dir"] = str(Path(student.run_dir) / "teacher")
    tree["seed"] = student.seed if student.teacher.seed is None else student.teacher.seed
    tree["data"]["reverse"] = True
    with about_teacher():
        _fit_layout(tree, student)
        recipe = from_tree(tree)
        if recipe.parallel.ranks != student.parallel.ranks:
            raise InputError(f"parallel: dp x tp x pp must be the student's {student.parallel.ranks} ranks")
    return recipe


@contextmanager
def about_teacher() -> Iterator[None]:
    """Point a refusal's key at the `teacher` section."""
    try:
        yield
    except InputError as error:
        keyed = str(error).split(":")[0].split(".")[0] in TEACHER_SECTIONS
        raise InputError(f"teacher.{error}" if keyed else f"teacher: {error}") from None


def _fit_layout(tree: Tree, student: Recipe) -> None:
    """A teacher too shallow for the student's pipeline spends those ranks on data parallelism."""
    plain = _parse(Recipe, merge(tree, {"model": {"init_from": None}}))
    layout, given = plain.parallel, student.teacher.parallel
    pp = layout.pp
    if "pp" not in given:
        pp = max(n for n in range(1, pp + 1) if pp % n == 0 and n <= plain.model.layers)
    dp = layout.replicas if "dp" in given else max(1, student.parallel.ranks // (pp * layout.tp))
    tree["parallel"] |= {"dp": dp, "pp": pp}
    if "micro_batch" not in student.teacher.train:
        tree["train"]["micro_batch"] = math.gcd(plain.train.micro_batch, plain.train.global_batch // dp)


def _with_imported_shape(model: Tree, source: str) -> Tree:
    shape = read_config(source).model_dump(mode="json", exclude={"vocab_size"})
    asked = _parse(Shape, shape | {key: model[key] for key in shape if key in model}, "model").model_dump(mode="json")
    for key, value in shape.items():
        if asked[key] != value:
            raise InputError(f"model.{key}: {source} has {value}, not {asked[key]}; remove the key")
    local = Path(source).expanduser()
    return model | shape | {"init_from": str(local.resolve()) if local.exists() else source}


def _parse(kind: type[Parsed], given: Any, *prefix: str) -> Parsed:
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        error = failure.errors()[0]
    path, message = [*prefix, *error["loc"]], error["msg"].removeprefix("Value error, ")
    if error["type"] == "unknown_key":
        path.append(error["ctx"]["key"])
    elif error["type"] == "missing":
        message = "it is missing; set it, or extend a recipe that does"
    elif error["type"] in ("model_type", "dict_type"):
        message = f"it is a section, not a value ({error['input']!r}); set the keys under it"
    elif error["type"] != "value_error":
        message = f"{message.split(', unable')[0].replace('Input should', 'it should')}, not {error['input']!r}"
    raise InputError(f"{'.'.join(map(str, path))}: {message}")
