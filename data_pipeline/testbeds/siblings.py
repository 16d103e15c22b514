"""Generates sibling discovery (Nagarajan et al. 2025): name three siblings of a hidden family, then their parent."""

from functools import cached_property
from random import Random
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .base import BOS, EOS, Example, Testbed


class Siblings(Testbed):
    name: Literal["siblings"]
    components: Annotated[int, Field(ge=1, le=64)] = 2  # independent graphs, each with one family in a row
    parents: Annotated[int, Field(ge=1, le=1000)] = 8
    children: Annotated[int, Field(le=1000)] = 64  # per component
    family: Annotated[int, Field(ge=3)] = 12  # children of each parent; families overlap

    @model_validator(mode="after")
    def _enough_children(self) -> Self:
        if self.children < self.family:
            raise ValueError("a family cannot be larger than children; raise that")
        return self

    @cached_property
    def graphs(self) -> list[dict[str, list[str]]]:
        random = Random(self.seed)
        return [
            {
                f"p{part}.{parent}": [f"c{part}.{child}" for child in random.sample(range(self.children), self.family)]
                for parent in range(self.parents)
            }
            for part in range(self.components)
        ]

    def words(self) -> list[str]:
        kinds = (("p", self.parents), ("c", self.children))
        return [f"{kind}{part}.{i}" for part in range(self.components) for kind, count in kinds for i in range(count)]

    @property
    def seq_len(self) -> int:
        return 4 * self.components + 2

    def draw(self, random: Random) -> Example:
        words = []
        for graph in self.graphs:
            parent = random.choice(list(graph))
            words += [*random.sample(graph[parent], 3), parent]
        return Example([BOS, *words, EOS], 1, self.holds_out(sorted(words)))
