"""Starts a job's ranks on this machine and watches them. Run as a module, it is one of those ranks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from data_pipeline.errors import InputError, Stopped
from data_pipeline.processes import become_child_of, cores

from .job import Job
from .stopping import SIGNALS, StopRequest
from .watchdog import HUNG_STATUS
from .world import Place, join


class RankError(InputError):
    """A rank failed. Unless the input was at fault, the message holds its traceback."""


def launch(job: Job, deadline: float | None = None) -> None:
    layout = job.student.recipe.parallel
    environment = {"OMP_NUM_THREADS": str(max(1, cores() // layout.ranks)), "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="foresight-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((job, deadline)))
        received: list[int] = []
        handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in SIGNALS}
        try:
            for rank in range(layout.ranks):
                # -P keeps a user's own `random.py` or `data_pipeline/` in the working directory out of the imports.
                command = [sys.executable, "-P", "-m", __name__, name, str(rank)]
                ranks.append(subprocess.Popen(command, env=environment, preexec_fn=partial(_start_rank, os.getpid())))
            while not any(codes := [process.poll() for process in ranks]) and None in codes:
                time.sleep(0.05)
                if received:
                    ranks[0].send_signal(received.pop())
        finally:
            for each, handler in handlers.items():
                signal.signal(each, handler)
            for process in ranks:
                process.kill()
            for process in ranks:
                process.wait()
        if any(codes):
            raise RankError(_first_error(codes, folder))
        if (folder / "stopped").exists():
            raise Stopped((folder / "stopped").read_text())


def _start_rank(parent: int) -> None:
    become_child_of(parent)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until its StopRequest can take them


def _first_error(codes: list[int | None], folder: Path) -> str:
    # A rank that was killed says nothing, while its neighbours complain of the broken connection.
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            hint = " (out of memory?)" if code == -signal.SIGKILL else ""
            return f"rank {rank} was killed by {signal.Signals(-code).name}{hint}"
    if HUNG_STATUS in codes:
        return "train.hang_minutes: the job made no progress for that long; the stacks above show where each rank stood"
    if (folder / "error").exists():
        return (folder / "error").read_text()
    return next(f"rank {rank} exited with status {code}" for rank, code in enumerate(codes) if code)


def _run_rank(folder: Path, rank: int) -> None:
    status = 0
    try:
        job, deadline = pickle.loads((folder / "job").read_bytes())
        stop, layout = StopRequest(deadline), job.student.recipe.parallel
        device = join(
            Place(rank, rank, layout.ranks, f"file://{folder}/rendezvous"),
            layout.device,
            job.student.recipe.train.hang_minutes,
        )
        from .loop import run_job  # imports DeepSpeed

        run_job(job, device, stop)
    except Stopped as stopped:
        if rank == 0:
            (folder / "stopped").write_text(str(stopped))
    except BaseException as error:
        status = 1
        expected = isinstance(error, InputError | OSError)
        (folder / f"error-{rank}").write_text(
            str(error) if expected else f"rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        )
        # The first to fail gets here before its connections close, so before any other rank can notice.
        with suppress(FileExistsError):
            os.link(folder / f"error-{rank}", folder / "error")
    sys.stdout.flush()
    os._exit(status)  # an orderly exit would wait for collectives and downloads that may never end


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]), int(sys.argv[2]))
