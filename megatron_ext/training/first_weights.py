"""Gives each part of a rank's model its first weights: drawn, imported, or a teacher's."""

import torch

from ..checkpoint.saving import TensorShard
from ..checkpoint.store import WEIGHT, Checkpoint, load_weights
from ..engine.stage import Unit
from ..model.initialize import initialize
from ..objectives.base import TEACHER
from ..parallel.layers import Placement, placements
from ..parallel.mesh import Mesh
from .run import Run


def saves(mesh: Mesh, place: Placement) -> bool:
    """Say whether this rank is the one that saves a parameter which the optimizer does not hold."""
    return mesh.data.rank == 0 and (place.sharded or mesh.tensor.rank == 0)


class FirstWeights:
    """Fills a unit when it is called. On a resume, the trainer then overwrites all that the checkpoint has trained."""

    def __init__(
        self, run: Run, mesh: Mesh, export_dtype: str, teacher: Checkpoint | None, resume: Checkpoint | None
    ) -> None:
        self.model, self.seed, self.mesh, self.export_dtype = run.recipe.model, run.recipe.seed, mesh, export_dtype
        self.teacher, self.resumes = teacher and teacher.tensors(), resume is not None
        source = None if resume or not run.imported else run.imported.source
        self.backbone = resume.tensors() if resume else source.weights() if source else None
        self.prefix = WEIGHT if resume else source.prefix if source else ""
        self.heads = source and source.heads()
        self.frozen: list[TensorShard] = []  # our part of a frozen backbone, before any rounding to bf16
        self.fates: dict[str, str] = {}  # what became of each objective's head, where the run starts from a model

    def __call__(self, unit: Unit) -> None:
        if unit.stream == TEACHER and self.teacher:
            load_weights(unit.module, self.teacher, f"{WEIGHT}model{unit.name.removeprefix(TEACHER)}")
        elif self.backbone is None or unit.owner:
            initialize(unit.module, self.seed, self.model.init_std, unit.name)
            if self.backbone and unit.owner and not self.resumes:
                self._import_head(unit, unit.owner)
        elif self.model.frozen or not self.resumes:
            load_weights(unit.module, self.backbone, self.prefix + unit.name)
            for place in placements(unit.module, WEIGHT + unit.name) if self.model.frozen else ():
                if saves(self.mesh, place):
                    values = place.parameter.data.to(getattr(torch, self.export_dtype))
                    self.frozen.append(TensorShard(place.name, place.full_shape, place.offset, values))

    def _import_head(self, unit: Unit, owner: str) -> None:
        places, stored = (
            list(placements(unit.module, self.prefix + unit.name)),
            self.heads.tensors if self.heads else {},
        )
        found = [place for place in places if place.name in stored]
        if any(tuple(stored[place.name].shape) != place.full_shape for place in found):
            self.fates[owner] = "starts afresh, since its sizes differ from those of the source's"
        elif found and self.heads:
            for place in found:
                self.heads.read_into(place.name, place.offset, place.parameter)
            self.fates[owner] = "keeps its head" + ", and what is new in it starts afresh" * (len(found) < len(places))
        elif places:
            self.fates[owner] = "starts afresh"
