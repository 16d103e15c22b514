"""Generates Manhattan walks (Vafa et al. 2024): an origin, a destination, and a random walk's compass turns."""

from functools import cached_property
from pathlib import Path
from random import Random
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from ..errors import InputError
from .base import BOS, EOS, Example, Testbed
from .streets import COMPASS, Streets, generated_city, parse_streets

STREETS = "streets.csv"  # the file in the dataset that holds the street graph


class Manhattan(Testbed):
    name: Literal["manhattan"]
    streets: Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().resolve()))] | None = None
    city_size: Annotated[int, Field(ge=3, le=300)] = 68  # corners per side of the city generated without a file
    max_tokens: Annotated[int, Field(ge=5, le=4096)] = 100

    @cached_property
    def table(self) -> bytes:
        try:
            return Path(self.streets).read_bytes() if self.streets else generated_city(self.city_size, self.seed)
        except OSError as error:
            raise InputError(f"data.testbed.streets: {self.streets} cannot be read ({error.strerror})") from None

    @cached_property
    def graph(self) -> Streets:
        return parse_streets(self.table, self.streets or STREETS)

    @cached_property
    def corners(self) -> list[str]:
        return list(self.graph)

    def with_streets(self, table: bytes) -> Self:
        """Use a dataset's own copy of the streets, since the original file may have moved."""
        vars(self)["table"] = table
        return self

    def files(self) -> dict[str, bytes]:
        return super().files() | {STREETS: self.table}

    def words(self) -> list[str]:
        return [*COMPASS, *self.corners]

    @property
    def seq_len(self) -> int:
        return self.max_tokens

    def draw(self, random: Random) -> Example | None:
        corner = origin = random.choice(self.corners)
        turns = []
        for _ in range(random.randint(1, self.max_tokens - 4)):
            if self.graph[corner]:
                turns.append(random.choice(list(self.graph[corner])))
                corner = self.graph[corner][turns[-1]]
        if corner == origin:
            return None
        return Example([BOS, origin, corner, *turns, EOS], 3, self.holds_out((origin, corner)))
