"""`foresight export`."""

from argparse import Namespace

from ..checkpoint.export import export
from ..checkpoint.store import Checkpoint


def export_checkpoint(arguments: Namespace) -> None:
    checkpoint = Checkpoint.latest(arguments.source)
    checkpoint.verify()
    export(checkpoint, arguments.out, arguments.dtype)
    print(f"Wrote step {checkpoint.record.step} to {arguments.out}")
