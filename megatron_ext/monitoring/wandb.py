"""Sends a run's metrics to wandb. All of it happens on a thread, so neither an error nor a stall reaches training."""

import json
import os
import queue
import shutil
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_pipeline.atomic import write_file

from ..checkpoint.store import SCORE
from ..config.recipe import Recipe
from ..runs.directory import RunDirectory
from .progress import warn

CLOSE_SECONDS, OFFLINE_CLOSE_SECONDS = 60, 600  # offline, a whole history may still be being written
SCORES_SECONDS = 60


class WandbLogger:
    """Logs to one wandb run. `wandb/run.json` holds its id, and the last step and the scores known to be sent."""

    def __init__(self, recipe: Recipe) -> None:
        self.settings, self.config = recipe.wandb, recipe.model_dump(mode="json")
        self.run, self.offline = (
            RunDirectory(recipe.run_dir),
            recipe.wandb.offline or os.environ.get("WANDB_MODE") == "offline",
        )
        self._lines: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(self.run.metrics.stat().st_size,), daemon=True)
        self._thread.start()

    def log(self, line: Mapping[str, Any]) -> None:
        if self._thread.is_alive():
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(OFFLINE_CLOSE_SECONDS if self.offline else CLOSE_SECONDS)

    def _run(self, earlier_bytes: int) -> None:
        try:
            self._send(earlier_bytes)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            warn(f"wandb failed ({cause}). Training goes on; the next start catches up.")

    def _send(self, earlier_bytes: int) -> None:
        import wandb

        settings, record = self.settings, self.run.wandb / "run.json"
        record.parent.mkdir(exist_ok=True)
        state: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "step": 0, "scores": []}
        state |= json.loads(record.read_bytes()) if record.exists() else {}
        # Offline, wandb cannot resume, and a later upload replaces an earlier. So each start holds the whole run.
        superseded = list(self.run.wandb.glob(f"offline-run-*-{state['id']}")) if self.offline else []
        state |= {"step": 0, "scores": []} if self.offline else {}
        write_file(record, json.dumps(state).encode())
        folder = self.run.path
        name = "/".join(folder.parts[-2:]) if folder == RunDirectory(folder.parent).teacher.path else folder.name
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or name,
            group=settings.group,
            id=state["id"],
            resume=None if self.offline else "allow",
            mode="offline" if self.offline else None,
            dir=folder,
            config=self.config,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
        # wandb drops a line whose own step is not past the last, as after a rollback. So ours is a plain metric.
        run.define_metric("*", step_metric="step")
        run.define_metric("eval/*", step_metric="eval/step")
        with self.run.metrics.open("rb") as file:
            while file.tell() < earlier_bytes:
                if (earlier := json.loads(file.readline()))["step"] > state["step"]:
                    run.log(earlier)
                    state["step"] = earlier["step"]
        looked = time.monotonic()
        while (line := self._lines.get()) is not None:
            run.log(dict(line))
            state["step"] = line["step"]
            if time.monotonic() > looked + SCORES_SECONDS:
                looked = time.monotonic()
                self._send_scores(run, state)
        self._send_scores(run, state)
        run.finish()
        for earlier_folder in set(superseded) - {Path(run.dir).parent}:
            shutil.rmtree(earlier_folder)
        write_file(record, json.dumps(state).encode())

    def _send_scores(self, run: Any, state: dict[str, Any]) -> None:
        for file in sorted(self.run.scores.glob(f"*/*/{SCORE}")):
            if file.parent.name not in state["scores"]:
                score = json.loads(file.read_bytes())
                task = score["task"] + (f"/T{temp:g}" if (temp := score["settings"].get("temperature")) else "")
                run.log({"eval/step": score["step"], **{f"eval/{task}/{k}": v for k, v in score["metrics"].items()}})
                state["scores"].append(file.parent.name)


def catch_up(recipe: Recipe) -> None:
    """Send the scores that arrived after training ended. The caller must hold the run's lock."""
    if recipe.wandb.project:
        WandbLogger(recipe).close()
