"""Training from object storage: moto's S3 server, on loopback."""

import os
import threading

import boto3
import pytest
from harness import Job, foresight, train, wait_until
from moto.server import ThreadedMotoServer

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.loader import Loader
from data_pipeline.load.mixture import Mixture
from data_pipeline.load.storage import Cache


@pytest.fixture
def bucket(monkeypatch, text_data):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (
        settings | {"S3_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "*"}
    ).items():
        monkeypatch.setenv(name, value)
    bucket = boto3.resource("s3", endpoint_url=endpoint).create_bucket(Bucket="corpora")
    for file in text_data.rglob("*.*"):
        bucket.upload_file(str(file), f"text/{file.relative_to(text_data)}")
    yield bucket
    server.stop()


def shard_bytes(folder):
    total = 0
    for file in folder.glob("*/*/*.mds"):
        try:  # noqa: SIM105
            total += file.stat().st_size
        except FileNotFoundError:
            pass
    return total


@pytest.mark.soak
def test_training_through_a_cache_smaller_than_the_dataset_equals_training_from_disk(tmp_path, bucket, text_data):
    local = Job(tmp_path / "local", text_data, "parallel.dp=2 train.steps=6 validation.rows=8")
    limit = sum(file.stat().st_size for file in text_data.rglob("*.mds")) // 3
    remote = local.but(
        f"data.path=s3://corpora/text data.cache_dir={tmp_path}/cache data.cache_limit={limit}", tmp_path / "s3"
    )
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            sizes.append(shard_bytes(tmp_path / "cache"))

    threading.Thread(target=watch, daemon=True).start()
    try:
        foresight("train", *remote.arguments)
    finally:
        done.set()
    train(local)
    assert remote.losses() == local.losses() and remote.metrics()[-1]["val/loss"] == local.metrics()[-1]["val/loss"]
    assert limit / 2 < max(sizes) <= limit


def test_shards_arrive_ahead_of_need(tmp_path, bucket):
    dataset = Dataset.open("s3://corpora/text/", Cache(tmp_path, 10**9))
    mixture = Mixture.of({"main": (dataset, 1)})
    order = mixture.order(1, 0)
    needed = {
        mixture.sources[0].train[order.pick(step, 0)[1]] // dataset.manifest.rows_per_shard for step in range(1, 11)
    }
    loader = Loader(mixture, order, range(1), last_step=10)
    loader.train(1)
    assert len(needed) > 3
    wait_until(lambda: {int(file.name.split(".")[1]) for file in tmp_path.glob("cached-*/*/*.mds")} == needed, 30)
    loader.close()


def test_a_damaged_shard_never_enters_the_cache(tmp_path, bucket, text_data):
    bucket.put_object(Key="text/train/shard.00000.mds", Body=(text_data / "train/shard.00000.mds").read_bytes()[::-1])
    with pytest.raises(InputError, match=r"s3://corpora/text/train is damaged: shard.00000.mds does not match"):
        Dataset.open("s3://corpora/text", Cache(tmp_path, 10**9)).shards("train")[0]
    assert not shard_bytes(tmp_path)
