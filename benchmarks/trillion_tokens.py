"""A 1T-token dataset, as an index without its shards: the cost to open and resume it, and what 64 nodes download.

python benchmarks/trillion_tokens.py
"""

import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from data_pipeline.load.dataset import Dataset
from data_pipeline.load.mixture import Mixture
from data_pipeline.manifest import MANIFEST, Manifest, SplitCounts, TokenizerInfo, checksum
from data_pipeline.mds import shard_name
from data_pipeline.writing import rows_per_shard

TOKENS, SEQ_LEN, SLOTS, NODES, SOURCES = 10**12, 8192, 512, 64, 4
ROWS, SHARD_ROWS = TOKENS // SEQ_LEN, rows_per_shard(4 * SEQ_LEN)


def write_index(folder):
    entries = [
        {
            "column_encodings": ["ndarray:uint32", "ndarray:uint32"],
            "column_names": ["lengths", "tokens"],
            "column_sizes": [None, None],
            **dict.fromkeys(["compression", "size_limit", "zip_data"]),
            **{"format": "mds", "hashes": ["xxh64"], "version": 2, "samples": min(SHARD_ROWS, ROWS - start)},
            "raw_data": {"basename": shard_name(number), "bytes": 2**25, "hashes": {"xxh64": f"{number:016x}"}},
        }
        for number, start in enumerate(range(0, ROWS, SHARD_ROWS))
    ]
    index = json.dumps({"version": 2, "shards": entries}).encode()
    (folder / "train").mkdir()
    (folder / "train" / "index.json").write_bytes(index)
    manifest = Manifest(
        tokenizer=TokenizerInfo(name="none", fingerprint="0", vocab_size=128_256, bos=0, eos=1),
        seq_len=SEQ_LEN,
        rows_per_shard=SHARD_ROWS,
        splits={
            "train": SplitCounts(rows=ROWS, tokens=TOKENS, documents=1),
            "val": SplitCounts(rows=0, tokens=0, documents=0),
        },
        checksums={"train/index.json": checksum(index)},
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json())


def simulate_epoch(dataset, share):
    """Every 32nd step. A node reads each of its shards 1,024 times, so it is most unlikely that one is missed."""
    mixture = Mixture.of({"main": (dataset, 1)}, unique_tokens=round(share * ROWS) * SEQ_LEN)
    subset, order = mixture.sources[0].train, mixture.order(SLOTS, 0)
    steps = range(1, len(subset) // SLOTS + 1, 32)
    rows = np.array([[subset[order.pick(step, slot)[1]] for slot in range(SLOTS)] for step in steps])
    downloads = 0
    for node in np.split(rows // SHARD_ROWS, NODES, axis=1):
        cache = {}  # in order of use
        for shard in node.flatten().tolist():
            downloads += cache.pop(shard, 1)
            cache[shard] = 0
            if len(cache) > 128:
                del cache[next(iter(cache))]
    shares = np.stack([np.bincount(batch * SOURCES // ROWS) / SLOTS for batch in rows])
    print(
        f"{share:4.0%} of it: {NODES} nodes with a 4 GB cache download {downloads * SHARD_ROWS / len(subset):.3f}x "
        f"what they use; each of {SOURCES} sorted sources has {shares.min():.1%} to {shares.max():.1%} of a batch"
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        writer = multiprocessing.Process(target=write_index, args=(Path(name),))  # so its memory is not counted
        writer.start()
        writer.join()
        before, began = psutil.Process().memory_info().rss, time.perf_counter()
        dataset = Dataset.open(name)
        shards, mixture = dataset.shards("train"), Mixture.of({"main": (dataset, 1)})
        opened = time.perf_counter()
        order = mixture.order(SLOTS, 0)
        needed = {shards.shard_of(mixture.sources[0].train[order.pick(123_456, slot)[1]]) for slot in range(SLOTS)}
        print(
            f"{ROWS:,} rows in {len(shards.entries):,} shards open in {opened - began:.2f} s; "
            f"the {len(needed)} shards of step 123,456 are known {time.perf_counter() - opened:.2f} s later; "
            f"memory grew by {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB"
        )
        for share in (1, 0.05):
            simulate_epoch(dataset, share)


if __name__ == "__main__":
    main()
