"""A recipe's name and overrides -> a checked `Recipe`. Every refusal is one line that starts with the key."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from data_pipeline.errors import InputError, about

from ..checkpoint.hugging_face import read_config
from ..engine.spec import ModelSpec
from ..model.config import LlamaConfig, Shape
from ..objectives.combined import Chosen
from ..objectives.ntp import NextToken
from ..objectives.registry import Registry, RegistryError
from .checks import check_recipe
from .layers import Tree, file_layers, find, merge, override_layer
from .recipe import Model, Recipe
from .section import Section, suggest

Parsed = TypeVar("Parsed", bound=Section)
TEACHER_SECTIONS = ("model", "data", "train", "optimizer", "parallel")


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    tree = load_tree(name, overrides)
    if "sweep" in tree:
        raise InputError(f"sweep: {name} is a study; run it with `foresight study`")
    return from_tree(tree)


def load_base(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """A recipe, or a study without its sweep."""
    return from_tree({key: value for key, value in load_tree(name, overrides).items() if key != "sweep"})


def load_tree(name: str, overrides: Sequence[str] = ()) -> Tree:
    path = find(name)
    base: Tree = {"run_dir": f"runs/{path.stem}"}
    return reduce(merge, [*file_layers(path), override_layer(list(overrides))], base)


def to_yaml(recipe: Recipe) -> str:
    """A recipe that means the same whatever becomes of the files that it extended."""
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def read_resolved(path: Path) -> Recipe:
    """A run's own `recipe.yaml`, which needs neither its plug-ins nor the model that it started from."""
    return parse_section(Recipe, next(file_layers(path)))


def from_tree(tree: Tree) -> Recipe:
    tree = dict(tree)
    if isinstance(named := tree.get("objectives") or {}, dict):
        tree["objectives"] = {name: given or {} for name, given in named.items() if given is not None}
    if isinstance(model := tree.get("model"), dict) and isinstance(source := model.get("init_from"), str) and source:
        tree["model"] = _with_imported_shape(model, source)
    recipe = parse_section(Recipe, tree)
    objectives = {name: config.model_dump(mode="json") for name, (_, config) in chosen_objectives(recipe).items()}
    recipe = recipe.model_copy(update={"objectives": objectives})
    check_recipe(recipe)
    _check_teacher_keys(recipe)
    return recipe


def _check_teacher_keys(recipe: Recipe) -> None:
    """Also where stage 1 will not run, so that a misspelt key never passes."""
    for section in TEACHER_SECTIONS:
        known = list(type(getattr(recipe, section)).model_fields)
        for key in getattr(recipe.teacher, section):
            if key not in known:
                raise InputError(f"teacher.{section}.{key}: unknown key; {suggest(key, known)}")
    for section, key in (("data", "reverse"), ("parallel", "device"), ("model", "init_from"), ("model", "frozen")):
        if key in getattr(recipe.teacher, section):
            raise InputError(
                f"teacher.{section}.{key}: stage 1 always trains a reverse model from scratch, on the student's "
                "devices; remove the key, or train a teacher as a run of its own and set teacher.path"
            )


def chosen_objectives(recipe: Recipe) -> Chosen:
    chosen = {}
    try:
        registry = Registry([Path(file) for file in recipe.plugins])
        for name, given in recipe.objectives.items():
            if name == NextToken.name:
                raise InputError(f"objectives.{name}: next-token prediction is always on, at weight 1; remove the key")
            if name not in registry.names:
                raise InputError(f"objectives.{name}: unknown objective; {suggest(name, registry.names)}")
            chosen[name] = (registry[name], parse_section(registry[name].Config, given, "objectives", name))
    except RegistryError as error:
        raise InputError(f"plugins: {error}") from None
    return chosen


def needs_teacher(recipe: Recipe) -> bool:
    return any("teacher" in kind.reads for kind, _ in chosen_objectives(recipe).values())


def model_spec(recipe: Recipe, model: LlamaConfig, seq_len: int, teacher: LlamaConfig | None) -> ModelSpec:
    return ModelSpec(
        model,
        chosen_objectives(recipe),
        seq_len,
        recipe.train.precision,
        recipe.seed,
        recipe.model.frozen,
        teacher,
        recipe.teacher.layer,
        stored_states=recipe.teacher.states == "stored",
    )


def teacher_recipe(student: Recipe) -> Recipe:
    """Stage 1: the student's recipe with NTP alone, from scratch, right to left, on the same ranks."""
    tree = student.model_dump(mode="json", exclude={"teacher", "objectives", "plugins", "branch_from", "evaluation"})
    tree["model"] |= {"init_from": None, "frozen": False}
    tree["train"]["skip_batches"] = []
    tree["parallel"]["split"] = None  # the student's allows for its objectives
    tree["wandb"]["name"] = student.wandb.name and f"{student.wandb.name}/teacher"
    tree = merge(tree, {section: getattr(student.teacher, section) for section in TEACHER_SECTIONS})
    tree["run_dir"] = str(Path(student.run_dir) / "teacher")
    tree["seed"] = student.seed if student.teacher.seed is None else student.teacher.seed
    tree["data"]["reverse"] = True
    with about_teacher():
        _fit_shape(tree, student)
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


def _fit_shape(tree: Tree, student: Recipe) -> None:
    """The sizes that were not given follow those that were. A teacher that has begun keeps its own."""
    given, theirs, ours = student.teacher.model, student.model, parse_section(Model, tree["model"], "model")
    if "kv_heads" not in given:
        tree["model"]["kv_heads"] = math.gcd(ours.heads, theirs.kv_heads)
    if "ffn_dim" not in given:
        begun = Path(tree["run_dir"]) / "recipe.yaml"
        if begun.exists() and (earlier := read_resolved(begun).model).dim == ours.dim != theirs.dim:
            tree["model"]["ffn_dim"] = earlier.ffn_dim
        else:
            tree["model"]["ffn_dim"] = -(-theirs.ffn_dim * ours.dim // theirs.dim)


def _fit_layout(tree: Tree, student: Recipe) -> None:
    """A teacher too shallow for the student's pipeline spends those ranks on data parallelism."""
    plain = parse_section(Recipe, tree)
    layout, given = plain.parallel, student.teacher.parallel
    pp = layout.pp
    if "schedule" not in given and (
        layout.route.stages > plain.model.layers or "global_batch" in student.teacher.train
    ):
        tree["parallel"]["schedule"] = "1f1b"
    if "pp" not in given:
        pp = max(n for n in range(1, pp + 1) if pp % n == 0 and n <= plain.model.layers)
    dp = layout.replicas if "dp" in given else max(1, student.parallel.ranks // (pp * layout.tp))
    tree["parallel"] |= {"dp": dp, "pp": pp}
    if "micro_batch" not in student.teacher.train:
        tree["train"]["micro_batch"] = math.gcd(plain.train.micro_batch, plain.train.global_batch // dp)


def _with_imported_shape(model: Tree, source: str) -> Tree:
    with about("model.init_from"):
        shape = read_config(source).model_dump(mode="json", exclude={"vocab_size"})
    asked = parse_section(Shape, shape | {key: model[key] for key in shape if key in model}, "model").model_dump(
        mode="json"
    )
    for key, value in shape.items():
        if asked[key] != value:
            raise InputError(f"model.{key}: {source} has {value}, not {asked[key]}; remove the key")
    local = Path(source).expanduser()
    return model | shape | {"init_from": str(local.resolve()) if local.exists() else source}


def parse_section(kind: type[Parsed], given: Any, *prefix: str) -> Parsed:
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
