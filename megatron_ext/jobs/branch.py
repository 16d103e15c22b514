"""Implements `branch_from`: a new run starts as a copy of another run's checkpoint, then resumes like any other."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from data_pipeline.atomic import sync
from data_pipeline.errors import InputError, about
from data_pipeline.load.mixture import source_keys
from data_pipeline.load.order import Ranges, Stretch, batch_at

from ..checkpoint.export import tokenizer_of
from ..checkpoint.saving import publish
from ..checkpoint.store import Checkpoint
from ..monitoring.progress import say
from ..runs.history import drop_steps_after, read_history
from ..runs.identity import differences
from ..runs.lineage import Joined, Lineage
from ..training.run import Run

DATA_KEYS = {"data.path", "data.unique_tokens", "train.global_batch"}
MAY_CHANGE = re.compile(
    r"branch_from|plugins\..*|optimizer\.(?!name).*|train\.(clip|z_loss|precision|spike_factor|skip_batches)"
    r"|model\.rope_(theta|scaling)|objectives|objectives\.\w+\.(weight|schedule|backbone_weight|backbone_warmup)"
)


def branch_of(run: Run) -> tuple[Run, Checkpoint]:
    """Return the run with what it inherits, and the checkpoint that it starts from."""
    assert run.recipe.branch_from is not None
    with about("branch_from"):
        parent = Checkpoint.latest(Path(run.recipe.branch_from))
    step, before = parent.record.step, parent.record.run
    changes = differences(before.experiment, run.experiment())
    if refused := [text for key, text in changes.items() if not (MAY_CHANGE.fullmatch(key) or key in DATA_KEYS)]:
        raise InputError(f"{'; '.join(refused)}; a branch keeps that as {parent.folder} has it")
    theirs = before.experiment.get("train.skip_batches", [])
    if _up_to(theirs, batch := batch_at(step, theirs)) != _up_to(run.recipe.train.skip_batches, batch):
        raise InputError(
            f"train.skip_batches: {parent.folder} has read up to batch {batch} and skipped {_up_to(theirs, batch)}; "
            "keep those, and add only later ones"
        )
    stretches = before.lineage.stretches
    if changes.keys() & DATA_KEYS:
        if tokenizer_of(parent).fingerprint != run.tokenizer.fingerprint:
            raise InputError(f"data: it has another tokenizer than {parent.folder}; prepare it with that run's")
        stretches = [*stretches, _stretch_up_to(parent)]
        _check_subsets(run, parent, stretches[-1])
    now = Joined(step, parent.record.updates)
    joined = {
        name: before.lineage.joined.get(name) if name in before.experiment["objectives"] else now
        for name in run.recipe.added_objectives
    }
    run = replace(run, lineage=Lineage(stretches=stretches, joined={k: v for k, v in joined.items() if v}))
    run = run.branched_at(step)
    if run.last_step <= step:
        key = "tokens" if run.recipe.train.tokens else "steps"
        raise InputError(f"train.{key}: a branch goes on counting from step {step}; raise it above that")
    return run, parent


def _stretch_up_to(parent: Checkpoint) -> Stretch:
    step, before = parent.record.step, parent.record.run
    slots, (ids, rounded) = before.experiment["train.global_batch"], zip(*before.experiment["data.path"], strict=True)
    seq_len = before.row_length
    if seq_len is None:  # before 0.4, only the metrics tell it from an imported model's context
        first = next(read_history(parent.run.metrics), None)
        seq_len = first["tokens"] // first["step"] // slots if first else before.seq_len
    tokens = before.lineage.tokens_at(step, slots * seq_len)
    return Stretch(step, tokens, slots, seq_len, source_keys(list(ids)), before.shares or list(rounded))


def _check_subsets(run: Run, parent: Checkpoint, last: Stretch) -> None:
    """Refuse a change of the rows that a source may use, since it could then not keep its place among them."""
    before, now = parent.record.run.experiment["data.unique_tokens"], run.recipe.data.unique_tokens
    for key, source in zip(run.mixture.keys, run.mixture.sources, strict=True):
        if key in last.sources:
            changed = round((before or 0) * last.shares[last.sources.index(key)]) != round((now or 0) * source.share)
        else:
            changed = bool(now) and any(key in each.sources for each in parent.record.run.lineage.stretches)
        if changed:
            raise InputError(
                f"data.unique_tokens: {source.dataset.location} would get another share of them than it had, and lose "
                "its place; keep that share, or start a new run with model.init_from"
            )


def start_branch(run: Run, parent: Checkpoint, teacher: Checkpoint | None) -> None:
    """Hard-link or copy the parent's checkpoint into the new run, so that the parent's clean-up cannot remove it."""
    parent.verify()
    draft = run.directory.draft(parent.record.step)
    draft.mkdir(parents=True)
    for name in parent.record.files:
        try:
            os.link(parent.folder / name, draft / name)
        except OSError:  # another file system, or another user's file
            sync(Path(shutil.copyfile(parent.folder / name, draft / name)))
    run.directory.write_recipe(run.recipe)
    if parent.run.metrics.exists():
        drop_steps_after(Path(shutil.copyfile(parent.run.metrics, run.directory.metrics)), parent.record.step)
    before, step = parent.record.run, parent.record.step
    # The files are still the parent's: an added objective has no weights yet, and a dropped one's are ignored.
    held = {name: keys for name, keys in before.objectives.items() if name in run.recipe.objectives or name == "ntp"}
    ours = run.description(teacher, (step, parent.id)).model_copy(update={"objectives": held})
    changes = differences(before.experiment, ours.experiment)
    # With other data or losses, a gradient of another size is no spike.
    afresh: dict[str, object] = (
        {"recent_norms": []}
        if changes.keys() & {*DATA_KEYS, "objectives", "model.rope_theta", "model.rope_scaling"}
        else {}
    )
    publish(run.directory, parent.record.model_copy(update={"run": ours} | afresh))
    _say_what_goes_on(run, parent)


def _say_what_goes_on(run: Run, parent: Checkpoint) -> None:
    had, has = set(parent.record.run.experiment["objectives"]) - {"ntp"}, set(run.recipe.added_objectives)
    lists = {"keeps the heads of": had & has, "starts afresh": has - had, "drops": had - has}
    if stretches := run.lineage.stretches:
        known = {key for each in stretches for key in each.sources}
        sources = {each.name: key in known for key, each in zip(run.mixture.keys, run.mixture.sources, strict=True)}
        lists["keeps its place in"] = {name for name in sources if sources[name]}
        lists["reads from the start"] = {name for name in sources if not sources[name]}
    parts = [f"; {verb} {', '.join(sorted(names))}" for verb, names in lists.items() if names]
    say(f"The branch starts from step {parent.record.step:,} of {parent.run.path}, with its moments{''.join(parts)}")


def _up_to(ranges: Ranges, batch: int) -> list[list[int]]:
    return [[first, last] for first, last in ranges if first <= batch]
