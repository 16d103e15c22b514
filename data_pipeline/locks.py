"""Locks files with the kernel's `flock`, which ends with its holder, however that dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from .errors import InputError


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock. If another process has it, wait or, given a `refusal`, raise that."""
    try:
        # A second's patience, since `foresight status` may be looking. A soft lock would outlive a killed job.
        held = filelock.FileLock(path, timeout=1 if refusal else -1, fallback_to_soft=False).acquire()
    except filelock.Timeout:
        raise InputError(refusal) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise InputError(
            f"the file system of {path.parent} has no flock; choose another, or have it mounted with the `flock` option"
        ) from None
    with held:
        yield
