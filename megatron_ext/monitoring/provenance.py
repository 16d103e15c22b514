"""Says which code, libraries and data an attempt runs on."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from data_pipeline.load.mixture import Mixture
from data_pipeline.load.storage import read_bytes
from data_pipeline.prepare.origin import ORIGIN

PACKAGE = "foresight-lm"
LIBRARIES = (
    *("torch", "triton", "deepspeed", "torchao", "flash-attn", "flash-attn-3", "flash-attn-4", "nvidia-nccl-cu12"),
    *("nvidia-nccl-cu13", "transformers", "tokenizers", "datasets", "mosaicml-streaming", "lm-eval", "numpy"),
)


def provenance(mixture: Mixture) -> dict[str, Any]:
    versions, revisions = {"python": platform.python_version()}, dict[str, str]()
    for name in (PACKAGE, *LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for source in mixture.sources:
        with suppress(Exception):  # a dataset from before 0.4, or from Python, has no such record
            revisions |= json.loads(read_bytes(source.dataset.location, ORIGIN))["revisions"]
    return {"versions": versions, "commit": _commit(), "revisions": revisions, "job": os.environ.get("SLURM_JOB_ID")}


def _commit() -> str | None:
    """Return the commit of the checkout that this runs from, or of the one that pip installed."""
    with suppress(OSError, subprocess.SubprocessError, metadata.PackageNotFoundError, KeyError):
        if ((root := Path(__file__).resolve().parents[2]) / ".git").exists():
            describe = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
        return json.loads(metadata.distribution(PACKAGE).read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"]
    return None
