"""Starts ranks on this machine and watches them. Run as a module, it is one of those ranks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError, Stopped
from data_pipeline.processes import become_child_of, cores

from ..runs.events import this_node
from .stopping import SIGNALS, StopRequest
from .watchdog import HUNG_STATUS
from .world import RankInfo, join

Work = Callable[[torch.device, StopRequest], None]


class RankError(InputError):
    """A rank failed. Unless the input was at fault, the message holds its traceback."""


class LocalRanks:
    """Keeps rank processes alive from one job to the next, so that a study pays for their imports once."""

    def __init__(self) -> None:
        self._ranks: list[tuple[subprocess.Popen[bytes], TextIO]] = []  # each with the pipe that brings its jobs
        self._device = ""

    def run(self, work: Work, size: int, device: str, hang_minutes: float | None, deadline: float | None) -> None:
        """Have `size` ranks join each other and call `work`, which must pickle."""
        if (size, device) != (len(self._ranks), self._device) or any(each.poll() for each, _ in self._ranks):
            self.close()
        with tempfile.TemporaryDirectory(prefix="foresight-") as name:
            folder, received = Path(name), list[int]()
            (folder / "job").write_bytes(pickle.dumps((work, size, device, hang_minutes, deadline)))
            handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in SIGNALS}
            try:
                self._device = device
                while len(self._ranks) < size:
                    self._start(len(self._ranks), size)
                for _, pipe in self._ranks:
                    print(folder, file=pipe, flush=True)
                while len(list(folder.glob("done-*"))) < size:
                    if any(codes := [process.poll() for process, _ in self._ranks]):
                        raise RankError(_first_error(codes, folder))
                    time.sleep(0.05)
                    if received:
                        self._ranks[0][0].send_signal(received.pop())
            except BaseException:
                self.close()
                raise
            finally:
                for each, handler in handlers.items():
                    signal.signal(each, handler)
            if (folder / "stopped").exists():
                raise Stopped((folder / "stopped").read_text())

    def close(self) -> None:
        for process, _ in self._ranks:
            process.kill()
        for process, pipe in self._ranks:
            process.wait()
            pipe.close()
        self._ranks = []

    def _start(self, rank: int, size: int) -> None:
        environment = {"OMP_NUM_THREADS": str(max(1, cores() // size)), "GLOO_SOCKET_IFNAME": "lo", **os.environ}
        theirs, ours = os.pipe()
        # -P keeps a user's own `random.py` or `data_pipeline/` in the working directory out of the imports.
        command = [sys.executable, "-P", "-m", __name__, *map(str, (rank, theirs, os.getpid()))]
        # The rank inherits this mask, which blocks the signals until its handlers are installed.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*SIGNALS, signal.SIGINT))
        try:
            self._ranks.append((subprocess.Popen(command, env=environment, pass_fds=[theirs]), os.fdopen(ours, "w")))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)


def _first_error(codes: list[int | None], folder: Path) -> str:
    # A rank that was killed says nothing, while its neighbours complain of the broken connection.
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            hint = " (out of memory?)" if code == -signal.SIGKILL else ""
            return f"rank {rank} on {this_node()} was killed by {signal.Signals(-code).name}{hint}"
    if HUNG_STATUS in codes:
        return "train.hang_minutes: the job made no progress; the lines above show where each rank stood"
    if (folder / "error").exists():
        return (folder / "error").read_text()
    return next(f"rank {rank} exited with status {code}" for rank, code in enumerate(codes) if code)


def _run_job(folder: Path, rank: int) -> None:
    try:
        work, size, device_type, hang_minutes, deadline = pickle.loads((folder / "job").read_bytes())
        stop = StopRequest(deadline)
        work(join(RankInfo(rank, rank, size, f"file://{folder}/rendezvous"), device_type, hang_minutes), stop)
    except Stopped as stopped:
        (folder / "stopped").write_text(str(stopped))
    except BaseException as error:
        expected = isinstance(error, InputError | OSError)
        message = str(error) if expected else f"rank {rank} on {this_node()} failed:\n{traceback.format_exc().rstrip()}"
        (folder / f"error-{rank}").write_text(message)
        # The first to fail gets here before its connections close, so before any other rank can notice.
        with suppress(FileExistsError):
            os.link(folder / f"error-{rank}", folder / "error")
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for collectives and downloads that may never end
    sys.stdout.flush()
    (folder / f"done-{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    number, jobs, parent = map(int, sys.argv[1:])
    become_child_of(parent)
    for line in os.fdopen(jobs):
        _run_job(Path(line.rstrip("\n")), number)
