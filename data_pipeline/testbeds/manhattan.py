"""Generates Manhattan walks (Vafa et al. 2024): an origin, a destination, and a random walk's compass turns."""

import csv
import io
from collections import defaultdict
from functools import cached_property
from itertools import product
from pathlib import Path
from random import Random
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from ..errors import InputError
from .base import BOS, EOS, Example, Testbed

COMPASS = {
    "N": (0, 1),
    "NE": (1, 1),
    "E": (1, 0),
    "SE": (1, -1),
    "S": (0, -1),
    "SW": (-1, -1),
    "W": (-1, 0),
    "NW": (-1, 1),
}
COLUMNS = ("source", "direction", "target")
Streets = dict[str, dict[str, str]]  # streets[corner][direction] is the next corner
STREETS = "streets.csv"  # the file in the dataset that holds the street graph


def parse_streets(content: bytes, where: str) -> Streets:
    try:
        reader = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{where} cannot be read as UTF-8 CSV: {error}") from None
    header = [name.lower() for name in lines[0][1]] if lines else []
    if not set(COLUMNS) <= set(header) or len(lines) < 2:
        raise InputError(
            f"{where}: its first line must be source,direction,target, with commas, and each other a street"
        )
    streets: Streets = defaultdict(dict)
    for number, cells in lines[1:]:
        source, direction, target = (dict(zip(header, cells, strict=False)).get(column, "") for column in COLUMNS)
        if not (source and target and direction.upper() in COMPASS):
            raise InputError(f"{where}, line {number}: a street is a corner, one of {', '.join(COMPASS)}, and a corner")
        source, target = ("@" + "_".join(corner.split()) for corner in (source, target))  # one word, never a direction
        if streets[source].setdefault(direction.upper(), target) != target:
            raise InputError(f"{where}, line {number}: another street already leaves that corner to the {direction}")
        streets.setdefault(target, {})
    return {corner: dict(sorted(turns.items())) for corner, turns in sorted(streets.items())}


def generated_city(size: int, seed: int) -> bytes:
    """Return the CSV of a grid with a two-way ring road around one-way streets, some closed, and a diagonal."""
    random, lines = Random(seed), [",".join(COLUMNS)]
    for x, y, (direction, (east, north)) in product(range(size), range(size), COMPASS.items()):
        ring = (east == 0 and x in (0, size - 1)) or (north == 0 and y in (0, size - 1))
        one_way = (east, north) in ((0, (-1) ** x), ((-1) ** y, 0)) and random.random() < 0.9
        if {x + east, y + north} <= set(range(size)) and (ring or one_way or (x == y and east == north)):
            lines.append(f"{x}.{y},{direction},{x + east}.{y + north}")
    return "\n".join(lines).encode()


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
