"""Runs `foresight export`."""

from argparse import Namespace

from data_pipeline.errors import InputError

from ..checkpoint.export import export, export_run
from ..checkpoint.store import Checkpoint


def export_checkpoint(arguments: Namespace) -> None:
    checkpoint = Checkpoint.latest(arguments.source)
    if arguments.out is None and (arguments.dtype or checkpoint.folder == arguments.source or not checkpoint.finished):
        raise InputError("--out is needed, since a run's own hf/ is only for its last step, in its own precision")
    step, out = checkpoint.record.step, arguments.out or checkpoint.run.export
    if arguments.out is not None or checkpoint.record.run.not_a_llama:  # which it refuses
        export(checkpoint, out, arguments.dtype)
    elif not export_run(checkpoint.run):
        print(f"{out} holds step {step} already, and is whole")
        return
    print(f"Wrote step {step} to {out}")
