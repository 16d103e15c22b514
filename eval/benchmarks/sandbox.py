"""Runs generated Python in bubblewrap: no network, no user's files, and one process with bounded time and memory."""

import platform
import shutil
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy

from data_pipeline.errors import InputError

PASSED = 42  # not 0, which a program could reach by leaving before its tests
STARTED = b"started"
ATTEMPTS = 3
ADVICE = "install bubblewrap 0.8 or later (`apt install bubblewrap`, or from conda-forge)"
SCRATCH_BYTES = 64 << 20
# Each architecture has its kernel ID, and the syscalls that start a process or take memory outside the address space.
REFUSED_CALLS = {
    "x86_64": (0xC000003E, {"clone": 56, "fork": 57, "vfork": 58, "clone3": 435, "shmget": 29, "memfd_create": 319}),
    "aarch64": (0xC00000B7, {"clone": 220, "clone3": 435, "shmget": 194, "memfd_create": 279}),
}
RUNNER = f"""
import os, resource, sys
for name, limit in zip(("CPU", "AS", "NOFILE", "CORE"), (*map(int, sys.argv[1:]), 64, 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
sys.path.append("/packages")
leave, program = os._exit, sys.stdin.read()
os.write(1, {STARTED!r})
for descriptor in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
try:
    exec(program, {{"__name__": "solution"}})
except BaseException:
    leave(1)
leave({PASSED})
"""


@dataclass(frozen=True)
class Sandbox:
    seconds: int  # of CPU time; three times as many may pass on the clock
    memory_bytes: int = 2 << 30

    def check(self) -> None:
        """Check that the sandbox starts. One that cannot would look like a model that solves nothing."""
        if shutil.which("bwrap") is None:
            raise InputError(f"generated code runs only in a sandbox, and there is none; {ADVICE}")
        if platform.machine() not in REFUSED_CALLS:
            raise InputError(f"the sandbox for generated code does not support {platform.machine()}")
        if not self.passes("import numpy"):
            raise InputError("the sandbox starts, but numpy does not load in it, and HumanEval+'s tests need that")

    def passes(self, program: str) -> bool:
        """Say whether the program runs to its end. A sandbox that fails before the program begins is an error."""
        for _ in range(ATTEMPTS):
            try:
                if (done := self._run(program)).stdout.startswith(STARTED):
                    return done.returncode == PASSED
                cause = " ".join(done.stderr.decode(errors="replace").split()) or f"status {done.returncode}"
            except subprocess.TimeoutExpired as late:
                if late.stdout:
                    return False
                cause = "it timed out"
        raise InputError(f"the sandbox cannot start ({cause}); {ADVICE}, and allow user namespaces")

    def _run(self, program: str) -> subprocess.CompletedProcess[bytes]:
        python, packages = Path(sys.executable).resolve(), Path(numpy.__file__).parent.parent
        visible = {str(path): str(path) for path in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", python)}
        visible |= {f"{sys.base_prefix}/lib": f"{sys.base_prefix}/lib"}
        visible |= {str(packages / name): f"/packages/{name}" for name in ("numpy", "numpy.libs")}  # for HumanEval+
        with tempfile.TemporaryFile() as rules:
            rules.write(_seccomp_filter())
            rules.seek(0)
            command = [
                *("bwrap", "--unshare-all", "--unshare-user", "--cap-drop", "ALL"),
                *("--die-with-parent", "--new-session"),
                *(word for source, target in visible.items() for word in ("--ro-bind-try", source, target)),
                *("--dev", "/dev", "--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
                *("--remount-ro", "/dev", "--remount-ro", "/", "--seccomp", str(rules.fileno()), "--clearenv"),
                *("--setenv", "OPENBLAS_NUM_THREADS", "1", "--setenv", "PYTHONHASHSEED", "0"),
                *("--setenv", "LD_LIBRARY_PATH", f"{sys.base_prefix}/lib"),
                *(str(python), "-S", "-X", "utf8", "-c", RUNNER, str(self.seconds), str(self.memory_bytes)),
            ]
            return subprocess.run(
                command,
                input=program.encode(errors="replace"),
                capture_output=True,
                timeout=3 * self.seconds,
                pass_fds=[rules.fileno()],
            )


def _seccomp_filter() -> bytes:
    """Return a seccomp program. RLIMIT_NPROC would not do: it does not bind root, and multiplies the memory limit."""
    machine, calls = REFUSED_CALLS[platform.machine()]
    load, if_equal, if_at_least, answer, allow, refuse = 0x20, 0x15, 0x35, 0x06, 0x7FFF0000, 0x00050001
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, machine), (answer, 0, 0, refuse), (load, 0, 0, 0)]
    for test, number in [(if_at_least, 1 << 30), *((if_equal, number) for number in calls.values())]:  # first, x32's
        steps += [(test, 0, 1, number), (answer, 0, 0, refuse)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (answer, 0, 0, allow)])
