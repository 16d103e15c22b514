"""Generates the A5 word problem, in which each position is labelled with the product of the permutations so far."""

from itertools import accumulate, combinations, permutations
from random import Random
from typing import Annotated, Literal

from pydantic import Field

from .base import Example, Testbed

EVEN = ["".join(each) for each in permutations("01234") if sum(a > b for a, b in combinations(each, 2)) % 2 == 0]


class A5(Testbed):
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
