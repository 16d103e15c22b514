"""Starts child processes that end with their parent."""

import ctypes
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import TypeVar

from .errors import InputError

PR_SET_PDEATHSIG = 1
Task = TypeVar("Task")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def die_with(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends, even if that is by SIGKILL."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def become_child_of(parent: int) -> None:
    """Die with `parent`, and leave Ctrl-C to it so that the user sees one message."""
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _start_worker(parent: int) -> None:
    become_child_of(parent)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each worker has one core


def worker_pool(workers: int) -> ProcessPoolExecutor:
    """Return a pool of spawned workers. The calling script needs an `if __name__ == "__main__"` guard."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (os.getpid(),))


def ordered_map(
    pool: ProcessPoolExecutor, function: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
) -> Iterator[Result]:
    """Map like `pool.map`, but submit at most `ahead` tasks beyond the results taken, so memory stays flat."""
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor:
        raise InputError(
            "a worker was killed (out of memory?); run the command again to go on, perhaps with fewer --workers"
        ) from None
    finally:
        for future in pending:
            future.cancel()
