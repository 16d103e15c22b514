"""Defines the base class of a recipe's sections, and the value types that they share."""

from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from data_pipeline.errors import InputError


def suggest(unknown: str, known: Sequence[str]) -> str:
    close = get_close_matches(unknown, known, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def refuse_unknown_keys(given: Any, kind: type[BaseModel]) -> None:
    for key in given if isinstance(given, dict) else ():
        if key not in kind.model_fields:
            context = {"key": key, "advice": suggest(str(key), list(kind.model_fields))}
            raise PydanticCustomError("unknown_key", "unknown key; {advice}", context)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        refuse_unknown_keys(given, cls)
        return {} if given == "" else given  # a heading with nothing under it


def _whole_number(value: Any) -> Any:
    """Convert text such as `5e10` to an integer."""
    try:
        number = Decimal(value) if isinstance(value, str) else None
    except InvalidOperation:
        return value
    return int(number) if number and number.is_finite() and number.adjusted() < 30 and number == int(number) else value


Count = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_whole_number)]
Size = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_whole_number)]
Width = Annotated[Size, Field(le=1 << 20)]  # of a matrix, or of a batch
Few = Annotated[Size, Field(le=1024)]  # layers, heads and the like
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


Parsed = TypeVar("Parsed", bound=Section)


def parse_section(kind: type[Parsed], given: Any, *prefix: str) -> Parsed:
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        error = failure.errors()[0]
    path, message = [*prefix, *error["loc"]], error["msg"].removeprefix("Value error, ")
    if error["type"] == "unknown_key":
        path.append(error["ctx"]["key"])
    elif error["type"] == "missing":
        message = "it is missing; set it, or extend a recipe that does"
    elif error["type"] in ("model_type", "dict_type"):
        message = f"it is a section, not a value ({error['input']!r}); set the keys under it"
    elif error["type"] != "value_error":
        message = f"{message.split(', unable')[0].replace('Input should', 'it should')}, not {error['input']!r}"
    raise InputError(f"{'.'.join(map(str, path))}: {message}")
