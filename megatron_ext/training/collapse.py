"""Warns when a run's final states have all become alike."""

from ..config.recipe import Recipe
from ..monitoring.progress import warn
from ..runs.directory import RunDirectory
from ..runs.events import record
from .loop import Callback
from .trainer import Metrics, Trainer

# The states of any new model are alike while it learns the tokens' frequencies, which ends soon after the warm-up.
GRACE_STEPS = 70
SIMILARITY = 0.6
IN_A_ROW = 10


class CollapseCallback(Callback):
    """Warns once, on rank 0. A pretrained model is left alone, since its states may be alike by nature."""

    def __init__(self, recipe: Recipe, home: RunDirectory) -> None:
        self.home = home
        self.watching = bool(recipe.added_objectives) and not recipe.model.init_from
        self.first_step, self.in_a_row = recipe.optimizer.warmup_steps + GRACE_STEPS, 0

    def log(self, trainer: Trainer, metrics: Metrics) -> None:
        alike = trainer.step >= self.first_step and metrics["state_similarity"] > SIMILARITY
        self.in_a_row = self.in_a_row + 1 if alike else 0
        if self.watching and self.in_a_row == IN_A_ROW:
            self.watching = False
            message = (
                f"the final states have collapsed: at step {trainer.step:,}, the mean cosine between two is "
                f"{metrics['state_similarity']:.2f}. Training on rarely undoes that. Start again with a longer "
                "objectives.NAME.backbone_warmup, a lower objectives.NAME.backbone_weight, or a lower optimizer.lr"
            )
            warn(message)
            record(self.home, "warning", about="collapse", message=message)
