"""Reads a street graph from a CSV file, or generates one."""

import csv
import io
from collections import defaultdict
from itertools import product
from random import Random

from ..errors import InputError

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
