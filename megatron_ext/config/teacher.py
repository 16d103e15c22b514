"""Derives the teacher's recipe from its student's."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_pipeline.errors import InputError

from .checks import TEACHER_SECTIONS
from .loading import parse_recipe
from .merging import Tree, merge
from .recipe import Model, Recipe
from .section import parse_section


def derive_teacher(student: Recipe, run_dir: Path) -> Recipe:
    """Return the student's recipe with NTP alone, from scratch, right to left, on the same ranks."""
    tree = student.model_dump(mode="json", exclude={"teacher", "objectives", "plugins", "branch_from", "evaluation"})
    tree["train"] |= {"skip_batches": [], "earlier_lengths": []}
    tree["parallel"]["split"] = None  # the student's allows for its objectives
    tree["wandb"]["name"] = student.wandb.name and f"{student.wandb.name}/teacher"
    tree = merge(tree, {section: getattr(student.teacher, section) for section in TEACHER_SECTIONS})
    if earlier := student.teacher.earlier_lengths:
        last = earlier[-1][0]
        lengths = {"steps": last, "earlier_lengths": [pair for pair in earlier if pair != (last, last)]}
        tree = merge(tree, {"train": lengths})
    tree["model"] = teacher_shape(student).model_dump(mode="json")
    if tree["data"]["path"] and not student.teacher.data.get("path"):  # the student has made it, and checked it
        tree["data"] |= {"prepare": None, "testbed": None}
    inherited = student.model.init_from or student.branch_from
    for source in tree["data"]["mixture"].values() if inherited else ():
        if isinstance(source, dict) and isinstance(prepare := source.get("prepare"), dict):
            prepare["tokenizer"] = prepare.get("tokenizer") or inherited
    tree["run_dir"] = str(run_dir)
    tree["seed"] = student.seed if student.teacher.seed is None else student.teacher.seed
    tree["data"]["reverse"] = True
    with about_teacher():
        _fit_layout(tree, student)
        recipe = parse_recipe(tree)
        if recipe.parallel.ranks != student.parallel.ranks:
            raise InputError(f"parallel: dp x tp x pp must be the student's {student.parallel.ranks} ranks")
    return recipe


@contextmanager
def about_teacher() -> Iterator[None]:
    """Prefix an InputError's key with the `teacher` section."""
    try:
        yield
    except InputError as error:
        keyed = str(error).split(":")[0].split(".")[0] in TEACHER_SECTIONS
        raise InputError(f"teacher.{error}" if keyed else f"teacher: {error}") from None


def teacher_shape(student: Recipe) -> Model:
    """Return the teacher's model. The sizes that were not given follow those that were."""
    given, theirs = student.teacher.model, student.model
    with about_teacher():
        ours = parse_section(Model, merge(theirs.model_dump(mode="json"), given), "model")
    follow = {"kv_heads": math.gcd(ours.heads, theirs.kv_heads), "ffn_dim": -(-theirs.ffn_dim * ours.dim // theirs.dim)}
    follow = {key: value for key, value in follow.items() if key not in given}
    return ours.model_copy(update=follow | {"init_from": None, "frozen": False})


def _fit_layout(tree: Tree, student: Recipe) -> None:
    """Fit the parallel layout to the teacher: pipeline ranks that it is too shallow for go to data parallelism."""
    plain = parse_section(Recipe, tree)
    layout, given = plain.parallel, student.teacher.parallel
    pp, too_shallow = layout.pp, layout.pipeline.stages > plain.model.layers
    if "schedule" not in given and (too_shallow or "global_batch" in student.teacher.train):
        tree["parallel"]["schedule"] = "1f1b"
    if "pp" not in given:
        pp = max(n for n in range(1, pp + 1) if pp % n == 0 and n <= plain.model.layers)
    dp = layout.replicas if "dp" in given else max(1, student.parallel.ranks // (pp * layout.tp))
    tree["parallel"] |= {"dp": dp, "pp": pp}
    if "micro_batch" not in student.teacher.train:
        tree["train"]["micro_batch"] = math.gcd(plain.train.micro_batch, plain.train.global_batch // dp)
