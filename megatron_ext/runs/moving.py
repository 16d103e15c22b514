"""Makes the paths in a run's stored recipe follow the run when it is moved or copied."""

import os
from pathlib import Path
from typing import Any

from ..config.merging import Tree

PATH_KEYS = ("run_dir", "branch_from", "plugins", "path", "states_path", "init_from", "tokenizer", "include_path")


def relocated(stored: Tree, folder: Path) -> Tree:
    """Return the recipe for the run that is now in `folder`. What the paths lead to is still checked by content."""
    if (before := Path(str(stored["run_dir"]))) == folder:
        return stored

    def follow(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: follow(name, each) for name, each in value.items()}
        if isinstance(value, list):
            return [follow(key, each) for each in value]
        if key not in PATH_KEYS or not (isinstance(value, str) and (path := Path(value)).is_absolute()):
            return value
        # A study's data and teachers lie beside its runs, and move with them.
        beside = os.path.normpath(folder / os.path.relpath(path, before))
        return beside if path.is_relative_to(before) or (Path(beside).exists() and not path.exists()) else value

    return follow("", stored)
