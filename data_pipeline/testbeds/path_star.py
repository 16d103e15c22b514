"""Generates path-star (Bachmann and Nagarajan 2024): given shuffled edges, find the arm from centre to goal."""

from itertools import pairwise
from random import Random
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .base import BOS, EOS, Example, Testbed


class PathStar(Testbed):
    name: Literal["path_star"]
    arms: Annotated[int, Field(ge=2)] = 2
    length: Annotated[int, Field(ge=2)] = 5  # the nodes on a path, including the centre
    labels: Annotated[int, Field(le=10**5)] = 100

    @model_validator(mode="after")
    def _enough_labels(self) -> Self:
        if self.labels < (nodes := 1 + self.arms * (self.length - 1)):
            raise ValueError(f"its {nodes} nodes need as many labels; raise labels")
        return self

    def words(self) -> list[str]:
        return ["|", "/", "=", *map(str, range(self.labels))]

    @property
    def seq_len(self) -> int:
        return 3 * self.arms * (self.length - 1) + self.length + 5

    def draw(self, random: Random) -> Example:
        centre, *others = map(str, random.sample(range(self.labels), 1 + self.arms * (self.length - 1)))
        paths = [[centre, *others[arm :: self.arms]] for arm in range(self.arms)]
        edges = [edge for path in paths for edge in pairwise(path)]
        random.shuffle(edges)
        listed = [word for edge in edges for word in (*edge, "|")]
        prompt = [BOS, *listed[:-1], "/", centre, paths[0][-1], "="]
        return Example([*prompt, *paths[0], EOS], len(prompt), self.holds_out(sorted(edges)))
