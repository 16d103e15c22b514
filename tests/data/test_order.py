"""Which rows a run sees, and when."""

from collections import Counter

import numpy as np
import pytest
from harness import TESTS, Job, train
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline.errors import InputError
from data_pipeline.load.order import Order, Stretch, Subset, permutation
from data_pipeline.rows import Row
from data_pipeline.writing import write_dataset


def stream(order, steps, first=1):
    return [order.pick(step, slot) for step in range(first, first + steps) for slot in range(order.slots)]


@given(rows=st.integers(1, 9000), share=st.floats(0, 1), slots=st.integers(1, 33), seed=st.integers(0, 3))
def test_each_epoch_is_a_new_permutation_of_the_subset(rows, share, slots, seed):
    size = max(1, round(share * rows))
    order = Order([Subset(rows, 8, size, 0)], [1], slots, seed)
    drawn = [index for _, index in stream(order, 2 * size // slots + 1)]
    first, second = drawn[:size], drawn[size : 2 * size]
    assert sorted(first) == sorted(second) == list(range(size))
    assert first != second or size < 10


@given(rows=st.integers(1, 9000), shares=st.tuples(st.floats(0, 1), st.floats(0, 1)))
def test_a_smaller_budget_is_a_subset_of_a_larger(rows, shares):
    sizes = [*sorted(max(1, round(share * rows)) for share in shares), rows]
    subsets = [Subset(rows, 8, size, 0) for size in sizes]
    small, large, whole = ({subset[index] for index in range(len(subset))} for subset in subsets)
    assert small <= large <= whole == set(range(rows))


def test_a_subset_is_spread_over_the_dataset():
    subset = Subset(1000, 4096, 100, 0)
    assert np.bincount([subset[index] // 250 for index in range(100)]).min() > 15


def test_the_order_of_format_1_never_changes():
    """A resumed run would read other rows than it had planned."""
    assert permutation(8, "subset", 0).tolist() == [1, 0, 3, 6, 2, 5, 4, 7]
    order = Order([Subset(10**6, 64, 10**5, 0), Subset(50, 64, 50, 0)], [3, 1], 4, 7)
    assert stream(order, 1, first=12345) == [(0, 78635), (0, 69257), (1, 18), (0, 2346)]


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=2, max_size=3),
    st.integers(1, 9),
    st.integers(1, 40),
)
def test_a_mixture_keeps_its_weights_and_reports_what_it_drew(sources, slots, steps):
    weights = [weight for _, weight in sources]
    order = Order([Subset(size, 4, size, 0) for size, _ in sources], weights, slots, 0)
    drawn = stream(order, steps)
    for number, weight in enumerate(weights):
        ours = [index for source, index in drawn if source == number]
        assert order.usage(number, steps) == (len(ours), len(set(ours)))
        in_last_batch = sum(source == number for source, _ in drawn[-slots:])
        assert abs(in_last_batch - slots * weight / sum(weights)) < 2


@pytest.mark.parametrize("share", [1, 0.05])
def test_64_nodes_download_little_more_than_they_use_and_mix_a_sorted_corpus(share):
    """As many shards as 1T tokens fill, but of 2 rows in place of 1,024, so that an epoch can be listed."""
    shards, slots = 119_210, 512
    subset = Subset(2 * shards, 2, round(share * 2 * shards), 0)
    order = Order([subset], [1], slots, 0)
    rows = np.array([subset[index] for _, index in stream(order, len(subset) // slots)]).reshape(-1, 64, 8)
    downloads = sum(len(np.unique(rows[:, node] // 2)) for node in range(64))
    assert 2 * downloads <= 1.1 * rows.size
    for batch in rows:  # stored as four sources, one after another
        assert np.abs(np.bincount(batch.flatten() * 2 // shards) / slots - 0.25).max() < 0.08


@pytest.fixture(scope="module")
def numbered(tmp_path_factory, tokenizer):
    """1,000 rows, each of which spells its own number."""
    folder = tmp_path_factory.mktemp("numbered")
    rows = [Row(np.array([number // 100, number % 100, 1, 1]), np.array([4])) for number in range(1000)]
    write_dataset(folder, tokenizer, rows, shard_bytes=512)
    return folder


def test_100_of_1000_rows_for_4_epochs_is_those_rows_4_times_at_every_layout_and_across_resumes(tmp_path, numbered):
    settings = (
        "data.unique_tokens=400 train.global_batch=20 train.micro_batch=5 model.layers=2 checkpoint.every=0 "
        f"plugins={TESTS / 'faults.py'}"
    )

    def seen(name, *legs):
        job = Job(tmp_path / name, numbered, f"{settings} objectives.fault.log={tmp_path / name}.log")
        for leg in legs:
            train(job.but(leg))
        steps = {}
        for line in (tmp_path / f"{name}.log").read_text().splitlines():
            step, hundreds, rest = map(int, line.split()[:3])
            steps.setdefault(step, []).append(100 * hundreds + rest)
        return job, {step: sorted(rows) for step, rows in steps.items()}

    job, whole = seen("whole", "train.epochs=4")
    assert list(Counter(row for rows in whole.values() for row in rows).values()) == [4] * 100
    assert (job.metrics()[-1]["data/main/unique_tokens"], job.metrics()[-1]["data/main/epochs"]) == (400, 4)
    # One resume at an epoch's edge, and one inside the third epoch.
    legs = (
        "train.steps=5 parallel.dp=2",
        "train.steps=12 parallel.tp=2 parallel.pp=2",
        "train.tokens=1600 parallel.dp=4",
    )
    assert seen("resumed", *legs)[1] == whole

    other = job.but(
        "train.epochs=4 seed=1 objectives.fsp_revlm=on teacher.train.global_batch=10", tmp_path / "other"
    ).plan()
    for run in (other.student, other.teacher_phase):
        assert {run.mixture.sources[0].train[index] for index in range(100)} == {
            r for rows in whole.values() for r in rows
        }


def test_a_mixture_shares_the_budget_by_weight_and_validates_each_source(tmp_path, text_data, row_data):
    sources = f"data.mixture.text.path={text_data} data.mixture.text.weight=3 data.mixture.rows.path={row_data}"
    job = Job(tmp_path / "run", None, f"{sources} data.unique_tokens=256 train.epochs=3 validation.rows=8")
    printed = train(job)
    last = job.metrics()[-1]
    assert last["step"] == 6 and "used 192 unique tokens of text, in 3 epochs" in printed
    assert [last[f"data/{name}/{key}"] for name in ("text", "rows") for key in ("unique_tokens", "epochs")] == [
        192,
        3,
        64,
        3,
    ]
    text, rows = last["val/source/text/loss"], last["val/source/rows/loss"]
    assert text != rows and last["val/loss"] == pytest.approx(0.75 * text + 0.25 * rows)
    with pytest.raises(InputError, match=f"data.unique_tokens: 250 are asked of {row_data}, which has 93"):
        job.but("data.unique_tokens=1000", tmp_path / "greedy").plan()


STRETCHES = st.lists(
    st.tuples(st.integers(1, 7), st.integers(0, 9), st.sampled_from([None, 0.5, 0.25])), min_size=2, max_size=4
)


@given(st.integers(1, 60), STRETCHES, st.integers(1, 7))
def test_across_branches_a_source_repeats_and_skips_no_row(size, stretches, last_slots):
    """Each stretch has its own batch size, steps and share of the source, which is at times left out."""
    subset, earlier, drawn = Subset(size, 4, size, 0), [], []
    for number, (slots, steps, share) in enumerate([*stretches, (last_slots, 3 * size, 1)]):
        keys = {None: ["other"], 1: ["ours"]}.get(share, ["ours", "other"][:: (-1) ** number])
        shares = [1] if len(keys) == 1 else [share if key == "ours" else 1 - share for key in keys]
        order, start = (
            Order([subset] * len(keys), shares, slots, 0, (), earlier, keys),
            earlier[-1].last_step if earlier else 0,
        )
        picks = [order.pick(step, slot) for step in range(start + 1, start + steps + 1) for slot in range(slots)]
        if share == 1:  # alone, its rows come in the order of their epochs
            before, last = Counter(drawn), [index for _, index in picks]
        drawn += [index for source, index in picks if keys[source] == "ours"]
        earlier = [*earlier, Stretch(start + steps, 0, slots, 1, keys, shares)]
    assert order.usage(0, start + steps) == (len(drawn), size)
    # Wherever an epoch ends, every row has been read equally often.
    end, epochs = order.lanes[0].next_epoch(0)
    for more in range(2):
        if end + more * size <= len(last):
            assert before + Counter(last[: end + more * size]) == Counter(dict.fromkeys(range(size), epochs + more))
