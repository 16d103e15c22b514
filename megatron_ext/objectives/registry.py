"""Finds objectives by name: ours, those of installed packages, and those in files that a recipe names."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError, about

from ..config.section import parse_section, suggest
from ..model.initialize import seed_for
from .base import Objective
from .bst import BeliefState
from .chosen import ObjectiveSpecs
from .ds_mtp import DeepSeekMtp
from .fsp_bow import FspBagOfWords
from .fsp_revlm import FspRevLM
from .jtp import Jtp
from .mtp import Mtp
from .mtp_skip import MtpSkip
from .nextlat import NextLat
from .nitp import NextImplicitToken
from .ntp import NextToken
from .soft_mtp import SoftMtp
from .top import TokenOrder

ENTRY_POINTS = "foresight.objectives"
BUILT_IN = (
    NextLat,
    FspRevLM,
    FspBagOfWords,
    Mtp,
    DeepSeekMtp,
    Jtp,
    MtpSkip,
    BeliefState,
    SoftMtp,
    TokenOrder,
    NextImplicitToken,
)


class Registry:
    def __init__(self, files: Sequence[Path] = ()) -> None:
        # Entry points load on demand, so that a broken package harms only the recipes that name its objective.
        offered: list[type[Objective] | EntryPoint] = [*BUILT_IN, *entry_points(group=ENTRY_POINTS)]
        offered += [objective for file in files for objective in _defined_in(file)]
        self._offers: dict[str, list[type[Objective] | EntryPoint]] = {}
        for offer in offered:
            if offer.name == NextToken.name or not offer.name.isidentifier():
                raise InputError(f"{offer.name!r} cannot name an objective; use another Python identifier")
            self._offers.setdefault(offer.name, []).append(offer)

    @property
    def names(self) -> list[str]:
        return list(self._offers)

    def __getitem__(self, name: str) -> type[Objective]:
        found = {offer.load() if isinstance(offer, EntryPoint) else offer for offer in self._offers[name]}
        if len(found) > 1:
            modules = " and ".join(sorted(str(sys.modules[each.__module__].__file__) for each in found))
            raise InputError(f"{modules} each define an objective named {name}; rename one")
        objective = found.pop()
        if not (isinstance(objective, type) and issubclass(objective, Objective)):
            raise InputError(f"the entry point {name} is not a subclass of Objective")
        if missing := sorted(objective.__abstractmethods__):
            raise InputError(f"the objective {name} must define {' and '.join(missing)}")
        if not isinstance(objective.reads, tuple | list | set) or not set(objective.reads) <= {"embedding", "teacher"}:
            raise InputError(
                f'the objective {name} has reads = {objective.reads!r}; use a tuple of "embedding" and "teacher"'
            )
        return objective


def chosen_objectives(settings: Mapping[str, Any], plugins: Sequence[str] = ()) -> ObjectiveSpecs:
    """Find the objectives of a recipe's `objectives` section, and check their keys."""
    with about("plugins"):
        registry = Registry([Path(file) for file in plugins])
        kinds = {name: registry[name] for name in settings if name in registry.names}
    kinds |= {NextToken.name: NextToken} if NextToken.name in settings else {}
    for name in settings.keys() - kinds.keys():
        raise InputError(f"objectives.{name}: unknown objective; {suggest(name, registry.names)}")
    ntp = parse_section(NextToken.Config, settings.get(NextToken.name, {}), "objectives", NextToken.name)
    if ntp == NextToken.Config():  # so that saying so does not make another experiment
        kinds.pop(NextToken.name, None)
    if not ntp.weight and len(kinds) == 1:
        raise InputError("objectives.ntp.weight: at 0, nothing is left to learn; switch another objective on")
    # Without NTP, the backbone has nothing else to learn from.
    defaults = {} if ntp.weight else {"backbone_weight": 1, "backbone_warmup": 0}
    return {
        name: (cls, parse_section(cls.Config, defaults | settings[name], "objectives", name))
        for name, cls in kinds.items()
    }


def code_checksum(kind: type[Objective]) -> str:
    """Hash a plug-in's code, with that of the user's modules that it imports. Comments and layout do not count."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    pending, code = [each.__module__ for each in kind.__mro__ if issubclass(each, Objective)], {}
    own = set(pending)
    while pending:
        file = getattr(sys.modules.get(name := pending.pop()), "__file__", None) or ""
        is_ours = name.split(".")[0] in ("megatron_ext", "data_pipeline")
        if name in code or is_ours or not file.endswith(".py") or (file.startswith(libraries) and name not in own):
            continue
        code[name] = ast.unparse(tree := ast.parse(Path(file).read_bytes()))
        for node in tree.body:
            if isinstance(node, ast.Import):
                pending += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), sys.modules[name].__package__
                )
                pending += [base, *(f"{base}.{each.name}" for each in node.names)]
    return f"{seed_for(*sorted(code.values())):x}"


def _defined_in(file: Path) -> list[type[Objective]]:
    name = f"foresight_plugin_{seed_for(os.path.realpath(file)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise InputError(f"{file} is not a Python file; name a file that defines an objective")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    defined = [each for each in vars(sys.modules[name]).values() if isinstance(each, type) and each.__module__ == name]
    objectives = [each for each in defined if issubclass(each, Objective) and "name" in vars(each)]
    if not objectives:
        raise InputError(f"{file} defines no subclass of Objective with a `name`")
    return objectives
