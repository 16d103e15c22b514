"""Keeps a run's `events.jsonl`: when each attempt began, on what, and how it ended. Also tells if one is going on."""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from data_pipeline.errors import Diverged, Stopped

from .directory import RunDirectory

Kind = Literal["start", "warning", "finished", "stopped", "diverged", "failed"]
ENDS = ("finished", "stopped", "diverged", "failed")
BEAT_SECONDS = 10
MISSED_BEATS = 9  # allows for clocks that differ, and for NFS's cache


def record(run: RunDirectory, kind: Kind, **details: Any) -> None:
    """Append an event. A full disk must not hide the error that is being recorded."""
    event = {"time": round(time.time(), 3), "event": kind, "host": socket.gethostname(), **details}
    with suppress(OSError), run.events.open("a") as file:
        file.write(json.dumps(event) + "\n")


def record_end(run: RunDirectory, error: BaseException, **details: Any) -> None:
    stopped = isinstance(error, Stopped | KeyboardInterrupt)
    kind: Kind = "stopped" if stopped else "diverged" if isinstance(error, Diverged) else "failed"
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    record(run, kind, cause=" ".join([first, *rest[-1:]])[:500], **details)


def blame(run: RunDirectory, node: str) -> bool:
    """Name the node at fault, or none with "", unless this attempt has had its first error. Say if this is that one."""
    with suppress(OSError), run.blame.open("x") as file:
        file.write(node)
        return True
    return False


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def attempts(run: RunDirectory) -> list[list[dict[str, Any]]]:
    """Return the events of each attempt. A line that a kill cut short is passed over."""
    found: list[list[dict[str, Any]]] = []
    for line in run.events.read_bytes().splitlines() if run.events.exists() else ():
        with suppress(ValueError, KeyError, TypeError, IndexError):
            if (event := json.loads(line))["event"] == "start" or event.get("early") or not found:
                found.append([])
            found[-1].append(event)
    return found


@contextmanager
def attempt(run: RunDirectory, **details: Any) -> Iterator[None]:
    """Record an attempt from its start to its end. The caller holds the run's lock."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):
                run.heartbeat.touch()

    run.blame.unlink(missing_ok=True)
    run.heartbeat.write_text(socket.gethostname())
    record(run, "start", **details)
    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    except BaseException as error:
        record_end(run, error)
        raise
    else:
        record(run, "finished")
    finally:
        done.set()
        thread.join()
        run.heartbeat.unlink(missing_ok=True)


def is_live(run: RunDirectory) -> bool:
    """Say whether a job holds the run. Some file systems keep locks to one node, so others also see a heartbeat."""
    try:
        with run.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    with suppress(OSError):
        fresh = time.time() - run.heartbeat.stat().st_mtime < BEAT_SECONDS * MISSED_BEATS
        return fresh and run.heartbeat.read_text() != socket.gethostname()
    return False
