"""Measures how long a draft-and-verify cycle takes on this machine at each draft length, and caches the result."""

import json
import os
import platform
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from data_pipeline.atomic import write_file
from data_pipeline.locks import locked
from data_pipeline.manifest import checksum

from .draft_length import DraftLengthPolicy
from .loading import Network
from .session import DecodingSession, Sampler

LENGTHS = (0, 1, 2, 3, 5, 8, 12)
PROMPT_TOKENS = 64
MIN_ROUNDS, MAX_ROUNDS, SECONDS = 4, 40, 1.5


def cycle_costs(network: Network, rows: int, sampler: Sampler) -> list[float]:
    assert network.drafter
    rows, device = 1 << (rows - 1).bit_length(), network.head.device
    on_gpu = device.type == "cuda"
    machine = torch.cuda.get_device_name(device) if on_gpu else (platform.node(), torch.get_num_threads())
    drafter = network.drafter.name, network.drafter.config.model_dump_json(), len(network.draft_head)
    sampling = bool(sampler.temperature), bool(sampler.top_k), sampler.top_p < 1
    model = network.llama.config.model_dump_json(), str(network.head.dtype)
    key = json.dumps([*model, drafter, machine, rows, sampling])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foresight" / "draft-costs"
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{checksum(key.encode())}.json"
    with locked(folder / ".lock"):
        if not file.exists():
            # Use a separate generator, so that the run that measures gives the same text as later ones.
            costs = _measure(network, rows, replace(sampler, generator=torch.Generator(device)))
            write_file(file, json.dumps(costs).encode())
    return json.loads(file.read_bytes())


def _measure(network: Network, rows: int, sampler: Sampler) -> list[float]:
    assert network.drafter
    longest = min(network.drafter.longest_draft or LENGTHS[-1], LENGTHS[-1])
    seconds: dict[int, list[float]] = {length: [] for length in sorted({min(each, longest) for each in LENGTHS})}
    session = DecodingSession(network, [[0] * PROMPT_TOKENS] * rows, longest + 1, sampler)
    session.start()
    deadline = time.monotonic() + SECONDS
    for turn in range(MAX_ROUNDS):
        for length, timings in seconds.items():
            session.lengths = [PROMPT_TOKENS - row % 2 * bool(length) for row in range(rows)]  # drafts make rows uneven
            began = time.perf_counter()
            session.advance(DraftLengthPolicy(length), [True] * rows)
            timings.append(time.perf_counter() - began)
        if turn >= MIN_ROUNDS and time.monotonic() > deadline:
            break
    monotonic = np.maximum.accumulate([median(timings[1:]) for timings in seconds.values()])
    return np.interp(range(longest + 1), list(seconds), monotonic).tolist()
