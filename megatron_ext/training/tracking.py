"""Sends a run's metrics to wandb. All of it happens on a thread, so neither an error nor a stall reaches training."""

import json
import queue
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_pipeline.atomic import write_file

from ..config.recipe import Recipe
from .progress import warn

CLOSE_SECONDS = 60


class Tracker:
    """`wandb/run.json` holds the wandb run's id, and the last step that it is known to have."""

    def __init__(self, recipe: Recipe, metrics: Path) -> None:
        self.recipe, self.folder = recipe, Path(recipe.run_dir)
        self._lines: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(metrics, metrics.stat().st_size), daemon=True)
        self._thread.start()

    def log(self, line: Mapping[str, Any]) -> None:
        if self._thread.is_alive():
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _run(self, metrics: Path, earlier_bytes: int) -> None:
        try:
            self._send(metrics, earlier_bytes)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            warn(f"wandb failed ({cause}). Training goes on; the next start catches up.")

    def _send(self, metrics: Path, earlier_bytes: int) -> None:
        import wandb

        settings, record = self.recipe.wandb, self.folder / "wandb" / "run.json"
        record.parent.mkdir(exist_ok=True)
        state = json.loads(record.read_bytes()) if record.exists() else {"id": uuid.uuid4().hex[:12], "step": 0}
        write_file(record, json.dumps(state).encode())
        name = "/".join(self.folder.parts[-2:]) if self.folder.name == "teacher" else self.folder.name
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or name,
            group=settings.group,
            id=str(state["id"]),
            resume=None if settings.offline else "allow",
            mode="offline" if settings.offline else None,
            dir=self.folder,
            config=self.recipe.model_dump(mode="json"),
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
        # wandb drops a line whose own step is not past the last, as after a rollback. So ours is a plain metric.
        run.define_metric("*", step_metric="step")
        with metrics.open("rb") as file:
            while file.tell() < earlier_bytes:
                if (earlier := json.loads(file.readline()))["step"] > state["step"]:
                    run.log(earlier)
                    state["step"] = earlier["step"]
        while (line := self._lines.get()) is not None:
            run.log(dict(line))
            state["step"] = line["step"]
        run.finish()
        write_file(record, json.dumps(state).encode())
