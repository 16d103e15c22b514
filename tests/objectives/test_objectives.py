"""What each objective reads and where its gradients go, in one process and without the engine."""

import math
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import TESTS, Job
from hypothesis import given
from hypothesis import strategies as st
from reference import documents_of

from data_pipeline.errors import InputError
from data_pipeline.rows import Row, expand
from megatron_ext.config.model import LlamaConfig
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.model.attention import AttentionContext
from megatron_ext.model.initialize import initialize
from megatron_ext.model.llama import Llama
from megatron_ext.model.streams import EncoderModel
from megatron_ext.monitoring.status import status_of
from megatron_ext.objectives import Batch, Context, CrossEntropy, Objective, States, Term, ahead
from megatron_ext.objectives.accumulator import LossAccumulator
from megatron_ext.objectives.bst import BeliefState
from megatron_ext.objectives.chosen import teacher_stream
from megatron_ext.objectives.combined import Objectives
from megatron_ext.objectives.registry import BUILT_IN, Registry
from megatron_ext.parallel.layers import Embedding
from megatron_ext.parallel.tensor import TensorGroup
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.training.collapse import CollapseCallback
from megatron_ext.training.trainer import corpus_of

CONFIG = LlamaConfig(dim=16, layers=2, heads=2, vocab_size=307)


def batch_of(lengths, prompts=None, padding=0, tokens=None):
    tokens = np.arange(1, sum(lengths) + padding + 1) if tokens is None else np.array(tokens)
    row = Row(tokens, np.array(lengths), prompts and np.array(prompts))
    return Batch.unpack(torch.from_numpy(expand([row])))


def make(name, corpus=None, seed=0, **settings):
    kind = Registry()[name]
    return kind(kind.Config(**settings), Context(CONFIG, seed=seed, teacher_dim=8, corpus=corpus))


@pytest.fixture(scope="module")
def counts(tmp_path_factory, row_data):
    return corpus_of(Job(tmp_path_factory.mktemp("run"), row_data).plan().student.mixture, 307)


def test_which_positions_count_written_out_in_full(counts):
    """Documents of 1, 2, 3 and 7 tokens, one of 6 with a prompt of 3, and two of padding."""
    batch = batch_of([1, 2, 3, 7, 6], prompts=[0, 0, 0, 0, 3], padding=2)
    one_ahead, two_ahead = "0 00 100 1111100 011100 00", "0 00 000 1111000 111000 00"
    table = {
        ("nextlat", "latent", 1): "0 10 110 1111110 111110 00",
        ("nextlat", "latent", 2): "0 00 100 1111100 111100 00",
        ("nextlat", "kl", 1): one_ahead,
        ("nextlat", "kl", 2): two_ahead,
        ("fsp_revlm", "", 1): "0 00 100 1111100 001100 00",
        ("fsp_bow", "", 1): "0 00 100 3332100 002100 00",
        **{(name, "", 1): one_ahead for name in ("mtp", "ds_mtp", "jtp", "mtp_skip", "soft_mtp")},
        **{(name, "", 1): "0 10 110 1111110 001110 00" for name in ("top", "nitp")},
        **{(name, "", 2): two_ahead for name in ("mtp", "ds_mtp", "jtp", "soft_mtp")},
    }
    settings = {"fsp_revlm": {}, "fsp_bow": {"tau": 4}, "mtp_skip": {"tau": 2}, "top": {}, "nitp": {}}
    found = {
        (kind.name, *term): "".join(map(str, mask[0].long().tolist()))
        for kind in set(BUILT_IN) - {BeliefState}  # which counts pairs
        for term, mask in make(kind.name, counts, **settings.get(kind.name, {"horizon": 2})).counts(batch).items()
    }
    assert found == {key: digits.replace(" ", "") for key, digits in table.items()}
    assert batch.labels[0].tolist() == [-1, 3, -1, 5, 6, -1, 8, 9, 10, 11, 12, 13, -1, -1, -1, 17, 18, 19, -1, -1, -1]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(0, 3), st.integers(0, 40))
def test_masks_and_flips_follow_the_documents(lengths, padding, distance):
    batch = batch_of(lengths, padding=padding)
    owner = [number for number, length in enumerate(lengths + [1] * padding) for _ in range(length)]
    assert batch.reaches(distance)[0].tolist() == [
        owner[t + distance : t + distance + 1] == [d] for t, d in enumerate(owner)
    ]
    assert batch.remaining()[0].tolist() == [owner[t + 1 :].count(d) for t, d in enumerate(owner)]
    backwards = batch_of([1] * padding + lengths[::-1], tokens=batch.tokens[0].flip(0).tolist())
    assert batch.flipped().pack().equal(backwards.pack())


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 4)), min_size=1, max_size=4), st.integers(1, 3), st.data())
def test_bst_takes_distinct_pairs_up_to_its_cap_and_all_that_end_a_document(documents, min_gap, data):
    lengths, prompts = [length for length, _ in documents], [min(each) for each in documents]
    starts, cap = np.cumsum([0, *lengths]).tolist(), data.draw(st.sampled_from([1, 1.5, 2, 8]))
    every = {
        (start + i, start + j): j == length - 1
        for start, length, prompt in zip(starts, lengths, prompts, strict=False)
        for i in range(max(0, prompt - 1), length)
        for j in range(i + min_gap, length)
    }
    batch, bst = batch_of(lengths, prompts, padding=1), make("bst", pairs=cap, min_gap=min_gap)
    rows = torch.cat([batch.flipped().pack(), batch.pack()])
    i, j, used = (each[1] for each in bst.pairs(Batch.unpack(rows)))
    taken = list(zip(i[used].tolist(), j[used].tolist(), strict=True))
    assert len(set(taken)) == len(taken) == min(len(every), int(cap * (sum(lengths) + 1)))
    assert {pair for pair, ends in every.items() if ends} <= set(taken) <= set(every)
    assert all(alone[0].equal(each) for alone, each in zip(bst.pairs(batch), (i, j, used), strict=True))


def test_over_the_steps_bst_draws_every_inner_pair_equally_often():
    bst, rows, drawn = make("bst", pairs=2), batch_of([12, 4]).pack(), Counter()
    for step in range(1500):
        i, j, _ = bst.pairs(Batch.unpack(rows, step))
        drawn.update(zip(i[0].tolist(), j[0].tolist(), strict=True))
    inner = [count / 1500 for (_, j), count in drawn.items() if j not in (11, 15)]
    assert inner == pytest.approx([(32 - 14) / 58] * 58, abs=0.05)


def test_a_row_can_bring_its_own_labels():
    row = Row(np.array([1, 2, 3, 4, 0]), np.array([2, 2]), labels=np.array([7, 8, -1, 9, 9]))
    batch = Batch.unpack(torch.from_numpy(expand([row])))
    assert batch.labels.tolist() == [[7, 8, -1, 9, -1]]
    assert batch.labelled(1).tolist() == [[True, False, True, False, False]]


@pytest.mark.parametrize("term", ["latent", "kl"])
def test_nextlats_gradient_reaches_its_start_and_its_tokens_and_nothing_else(term):
    """One rollout of two steps from position 0; the only later position with a label is 2."""
    batch = batch_of([3], padding=1) if term == "latent" else batch_of([4])
    kind = Registry()["nextlat"]
    objectives = Objectives({"nextlat": (kind, kind.Config(horizon=2, backbone_warmup=0))}, Context(CONFIG))
    head = Embedding(307, 16, TensorGroup())
    initialize(torch.nn.ModuleList([objectives, head]), 0, 0.3)
    trunk, final, embedding = (torch.randn(1, 4, 16, requires_grad=True) for _ in range(3))
    states = States(trunk, final, AttentionContext.of(batch.positions, CONFIG), {"embedding": embedding})
    scales = {key: float(key == ("nextlat", Term(term, 2))) for key in objectives.counts(batch)}
    objectives(states, batch, head, scales, LossAccumulator()).backward()

    assert final.grad[0].any(-1).tolist() == [True, False, False, False]
    assert embedding.grad[0].any(-1).tolist() == [False, True, True, False]
    assert all(parameter.grad.any() for parameter in objectives.parameters())
    assert not head.weight.grad.any() and trunk.grad is None


@pytest.mark.parametrize("layer", [None, 1])
def test_the_teachers_target_depends_on_x_t_plus_2_onwards_in_its_document_only(layer):
    teacher = EncoderModel(teacher_stream(CONFIG, layer), TensorGroup())
    initialize(teacher, 0, 0.3)
    lengths, t = [3, 8, 3], 5

    def target(tokens):
        return ahead(teacher.states(batch_of(lengths, tokens=tokens)), 2)[0, t]

    tokens = list(range(14))
    moved = [j for j in tokens if not target([*tokens[:j], 99, *tokens[j + 1 :]]).equal(target(tokens))]
    assert moved == [7, 8, 9, 10]


def test_editing_one_document_moves_no_other():
    model = Llama(CONFIG, TensorGroup())
    initialize(model, 0, 0.3)

    def states(tokens):
        batch = batch_of([2, 3, 2], tokens=tokens)
        return model(model.embed_tokens(batch.tokens), AttentionContext.of(batch.positions, CONFIG))[1][0]

    moved = (states([1, 2, 3, 4, 5, 6, 7]) != states([1, 2, 3, 9, 5, 6, 7])).any(-1)
    assert moved.tolist() == [False, False, False, True, True, False, False]


def test_rope_tells_256_from_257_in_bf16():
    rotated = AttentionContext.of(torch.tensor([[256, 257]]), CONFIG).rotate(torch.ones(2, 1, 8, dtype=torch.bfloat16))
    assert rotated[:, 0, 0].tolist() == pytest.approx([math.cos(p) - math.sin(p) for p in (256, 257)], abs=0.01)


def test_nextlat_has_the_papers_size_at_the_papers_width():
    kind = Registry()["nextlat"]
    with torch.device("meta"):
        nextlat = kind(kind.Config(), Context(LlamaConfig(dim=2048, layers=1, heads=16, vocab_size=1)))
    assert sum(parameter.numel() for parameter in nextlat.parameters()) == 82_726_912


@pytest.mark.parametrize("tau", [4, None])
def test_the_bags_bias_starts_at_each_tokens_log_odds(counts, rows, tau):
    documents = documents_of(rows)
    windows = [d.x[t + 2 : tau and t + tau + 1] for d in documents for t in range(len(d.x) - 2) if d.scored(t + 1)]
    occurrences = np.bincount([token for d in documents for token in d.x], minlength=307) + 1
    present = 1 - (1 - occurrences / occurrences.sum()) ** np.mean([len(window) for window in windows])
    assert make("fsp_bow", counts, tau=tau).bias.tolist() == pytest.approx(np.log(present / (1 - present)), abs=1e-5)


def test_mtp_skip_draws_every_offset_from_the_seed():
    draws = [
        [skip.offset(step) for step in range(200)] for skip in (make("mtp_skip", seed=s, tau=5) for s in (0, 0, 1))
    ]
    assert set(draws[0]) == {2, 3, 4, 5} and draws[0] == draws[1] != draws[2]


def test_a_loss_of_the_wrong_shape_is_refused():
    class Averaged(Objective):
        def counts(self, batch):
            return {Term(): batch.labelled()}

        def forward(self, states, batch):
            return {Term(): states.final.mean()}

    batch, objectives = batch_of([4]), Objectives({"mean": (Averaged, Averaged.Config())}, Context(CONFIG))
    states, scales = States(*torch.zeros(2, 1, 4, 16), None, {}), dict.fromkeys(objectives.counts(batch), 1.0)
    with pytest.raises(ValueError, match="objective mean must give a count and a loss for each position"):
        objectives(states, batch, Embedding(307, 16, TensorGroup()), scales, LossAccumulator())


def test_a_prediction_counted_where_there_is_no_label_is_refused():
    class Careless(Objective):
        def counts(self, batch):
            return {Term(): batch.reaches(1)}

        def forward(self, states, batch):
            return {Term(): CrossEntropy(states.final, 1)}

    batch, objectives = batch_of([4]), Objectives({"careless": (Careless, Careless.Config())}, Context(CONFIG))
    states, scales = States(*torch.zeros(2, 1, 4, 16), None, {}), dict.fromkeys(objectives.counts(batch), 1.0)
    objectives(states, batch, Embedding(307, 16, TensorGroup()), scales, accumulator := LossAccumulator())
    with pytest.raises(ValueError, match=r"objective careless counts .* where no label is to be predicted"):
        accumulator.metrics(scales, torch.clone)


def test_only_the_objectives_package_names_an_objective():
    # Two names are too short to look for inside other words, and one of those is English.
    short = {"top": r"\"top\"|objectives\.top\b|TokenOrder", "bst": r"\bbst\b"}
    names = re.compile("|".join(short.get(kind.name, kind.name) for kind in BUILT_IN), re.IGNORECASE)
    sources = [file for file in (TESTS.parent / "megatron_ext").rglob("*.py") if file.parent.name != "objectives"]
    assert len(sources) > 30 and [file for file in sources if names.search(file.read_text())] == []


def test_the_model_and_the_objectives_import_without_the_trainers_libraries():
    blocked = "deepspeed", "streaming", "transformers", "datasets", "tokenizers"
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    script += "import megatron_ext.objectives.registry, megatron_ext.objectives.combined, megatron_ext.model.streams"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_guide_shows_the_example_that_is_tested():
    example = (TESTS.parent / "examples" / "contrastive.py").read_text()
    assert example[example.index("import torch") :] in (TESTS.parent / "docs" / "writing-an-objective.md").read_text()


def test_a_collapse_is_reported_once_and_a_new_models_first_steps_are_not(tmp_path, capsys):
    watcher = CollapseCallback(load_recipe("quickstart"), RunDirectory(tmp_path))
    for step in range(1, 400):
        watcher.log(SimpleNamespace(step=step), {"state_similarity": 0.99 if step < 80 or step > 200 else 0.2})
    assert re.findall(r"collapsed: at step (\d+).*backbone_warmup", capsys.readouterr().err) == ["210"]
    assert "collapsed" in status_of(RunDirectory(tmp_path), []).warnings[0]


@pytest.mark.parametrize("key", ["mtp.horizon", "bst.min_gap"])
def test_a_distance_that_no_row_has_is_refused(tmp_path, row_data, key):
    assert not Job(tmp_path, row_data, f"objectives.{key}=15").plan().done
    with pytest.raises(InputError, match=f"objectives.{key}: rows have only 16 tokens"):
        Job(tmp_path, row_data, f"objectives.{key}=16").plan()
