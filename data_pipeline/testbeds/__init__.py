"""Generates the papers' synthetic tasks as ordinary datasets. docs/testbeds.md describes them."""

from typing import Annotated

from pydantic import Field, TypeAdapter

from ..load.dataset import Dataset
from .base import SETTINGS, Testbed
from .manhattan import STREETS, Manhattan
from .puzzles import A5, Countdown, PathStar, Siblings

__all__ = ["A5", "BY_NAME", "AnyTestbed", "Countdown", "Manhattan", "PathStar", "Siblings", "Testbed", "testbed_of"]

AnyTestbed = Annotated[PathStar | A5 | Countdown | Manhattan | Siblings, Field(discriminator="name")]
BY_NAME: dict[str, type[Testbed]] = {
    "path_star": PathStar,
    "a5": A5,
    "countdown": Countdown,
    "manhattan": Manhattan,
    "siblings": Siblings,
}


def testbed_of(dataset: Dataset) -> Testbed | None:
    if SETTINGS not in dataset.manifest.checksums:
        return None
    testbed: Testbed = TypeAdapter(AnyTestbed).validate_json(dataset.read(SETTINGS))
    return testbed.with_streets(dataset.read(STREETS)) if isinstance(testbed, Manhattan) else testbed
