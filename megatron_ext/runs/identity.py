"""Says which keys make a run the experiment that it is, and how two experiments differ."""

from typing import Any

from data_pipeline.load.mixture import Mixture

from ..config.merging import flatten
from ..config.recipe import LENGTHS, Recipe
from .migrations import added_keys

IMPORTED = "model.init_from.weights"
# A resumed run may change these.
FREE_KEYS: dict[str, Any] = {
    **dict.fromkeys(("run_dir", "plugins", "parallel", "speed", "validation", "checkpoint"), True),
    **dict.fromkeys(("evaluation", "wandb"), True),
    "train": {*LENGTHS, "earlier_lengths", "micro_batch", "max_skipped", "max_minutes", "hang_minutes"},
    "data": {"path", "mixture", "prepare", "testbed", "cache_dir", "cache_limit"},
    "teacher": {
        "path",
        "states",
        "states_path",
        "earlier_lengths",
        "seed",
        "model",
        "data",
        "train",
        "optimizer",
        "parallel",
    },
}


def experiment_of(recipe: Recipe, mixture: Mixture) -> dict[str, Any]:
    """Return, by dotted key, everything that decides the result but the run's length."""
    tree = recipe.model_dump(mode="json", exclude=FREE_KEYS)
    tree["train"]["clip"] = recipe.train.clip or None
    contents = [[source.dataset.manifest.id, round(source.share, 12)] for source in mixture.sources]
    return {"objectives": sorted(recipe.objectives), "data.path": contents, **flatten(tree)}


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describe, by key, how an experiment has changed. A key that was added since then counts with its old value."""
    before = added_keys(before["objectives"]) | before
    changed = [key for key in now if key in before and before[key] != now[key]]
    if IMPORTED in before and IMPORTED in now:  # the weights decide, and not where they lie
        changed = [key for key in changed if key != "model.init_from"]
    return {key: f"{key}: {_change(key, before[key], now[key])}" for key in changed}


def _change(key: str, before: Any, now: Any) -> str:
    if key.startswith("plugins."):
        return "its code has changed"
    return {"data.path": "other data", IMPORTED: "other weights (of a run that went on, name the checkpoint)"}.get(
        key, f"{before} -> {now}"
    )
