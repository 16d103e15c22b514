"""Generates Countdown problems: reach a target from four numbers, in three equations."""

from functools import cached_property
from random import Random
from typing import Annotated, Literal

from pydantic import Field

from .base import BOS, EOS, Example, Testbed

PAUSES = 8
TARGETS = range(10, 101)


class Countdown(Testbed):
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
