"""Generates the testbeds that are puzzles: A5, Countdown, path-star and sibling discovery."""

from functools import cached_property
from itertools import accumulate, combinations, pairwise, permutations
from random import Random
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .base import BOS, EOS, Example, Testbed

EVEN = ["".join(each) for each in permutations("01234") if sum(a > b for a, b in combinations(each, 2)) % 2 == 0]
PAUSES = 8
TARGETS = range(10, 101)


class A5(Testbed):
    """The A5 word problem, in which each position is labelled with the product of the permutations so far."""

    name: Literal["a5"]
    length: Annotated[int, Field(ge=2, le=4096)] = 12
    test_length: Annotated[int, Field(ge=2, le=4096)] = 36

    def words(self) -> list[str]:
        return EVEN

    @property
    def seq_len(self) -> int:
        return self.length

    def draw(self, random: Random) -> Example:
        """Draw an example. It has no BOS, so that the first state is the first element's."""
        words = random.choices(EVEN, k=self.length)
        products = accumulate(words, lambda so_far, then: "".join(then[int(place)] for place in so_far))
        return Example(words, 0, self.holds_out(words), list(products))


class Countdown(Testbed):
    """Reach a target from four numbers, in three equations."""

    name: Literal["countdown"]
    largest_number: Annotated[int, Field(ge=4, le=100)] = 99
    largest_result: Annotated[int, Field(ge=100, le=10**5)] = 10_000

    def words(self) -> list[str]:
        return [*"+-*/=|.", *map(str, range(1, self.largest_result + 1))]

    @property
    def seq_len(self) -> int:
        return 6 + PAUSES + 18

    def draw(self, random: Random) -> Example | None:
        numbers = random.choices(range(1, self.largest_number + 1), k=4)
        left, equations = list(numbers), []
        while len(left) > 1:
            a, b = (left.pop(random.randrange(len(left))) for _ in range(2))
            results = {"+": a + b, "-": a - b, "*": a * b, "/": a // b * (a % b == 0)}
            if not (signs := [sign for sign, result in results.items() if 0 < result <= self.largest_result]):
                return None
            left.append(results[sign := random.choice(signs)])
            equations += [str(a), sign, str(b), "=", str(left[-1]), "|"]
        if left[0] not in TARGETS:
            return None
        prompt = [BOS, *map(str, numbers), str(left[0]), *"." * PAUSES]
        return Example([*prompt, *equations[:-1], EOS], len(prompt), left[0] in self.held_out_targets)

    @cached_property
    def held_out_targets(self) -> list[int]:
        return Random(self.seed).sample(TARGETS, len(TARGETS) // 10)


class PathStar(Testbed):
    """Given shuffled edges, find the arm from centre to goal (Bachmann and Nagarajan 2024)."""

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


class Siblings(Testbed):
    """Sibling discovery (Nagarajan et al. 2025): name three siblings of a hidden family, then their parent."""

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
