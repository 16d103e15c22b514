"""The testbeds: their data, their metrics on a perfect and a random player, and the analyses."""

import json
from itertools import permutations, product

import pytest
import torch
from harness import Job, command, train

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.rows import Row
from data_pipeline.testbeds import A5, Countdown, Manhattan, PathStar, Siblings
from data_pipeline.testbeds.base import EOS
from data_pipeline.testbeds.manhattan import parse_streets
from data_pipeline.testbeds.puzzles import EVEN
from megatron_ext.eval.generation import Decoder
from megatron_ext.eval.scores import Analysis, StreetMap
from megatron_ext.eval.testbeds import puzzles, rides
from megatron_ext.eval.testbeds.metrics import convergence, measure
from megatron_ext.eval.testbeds.predictors import ModelPredictor, RecurrentPredictor
from megatron_ext.eval.testbeds.street_map import implied_map

SIZES = {"train_size": 400, "test_size": 100}
STAR = PathStar(name="path_star", arms=2, length=3, labels=5, **SIZES)
GROUP = A5(name="a5", length=2, test_length=6, **SIZES)
SUMS = Countdown(name="countdown", largest_number=9, largest_result=100, **SIZES)
FAMILIES = Siblings(name="siblings", components=2, parents=3, children=12, family=4, **SIZES)
CITY = Manhattan(name="manhattan", city_size=4, max_tokens=16, **SIZES)


def scripted(testbed, allowed):
    """Each word that `allowed` gives for a text is equally likely."""

    def predictor(texts):
        probs = torch.zeros(len(texts), len(testbed.vocabulary))
        for row, text in zip(probs, texts, strict=True):
            row[[testbed.ids[word] for word in ([] if text[-1] == EOS else allowed(text)) or [EOS]]] = 1
        return probs / probs.sum(-1, keepdim=True)

    return predictor


def reciting(testbed):
    answers = {tuple(each.words[: each.prompt]): each.words for each in testbed.examples(True)}
    prompt = len(next(iter(answers)))
    return lambda text: [answers[tuple(text[:prompt])][len(text)]]


def multiplying(text):
    product_matrix = torch.eye(5)
    for word in text:
        product_matrix = product_matrix @ torch.eye(5)[list(map(int, word))]
    return ["".join(map(str, product_matrix.argmax(-1).tolist()))]


def naming_a_family(text):
    part, said = divmod(len(text) - 1, 4)
    if part == FAMILIES.components:
        return []
    named = set(text[len(text) - said :])
    fitting = {parent: children for parent, children in FAMILIES.graphs[part].items() if named <= set(children)}
    return list(fitting) if said == 3 else [child for each in fitting.values() for child in each if child not in named]


def driving(text):
    corner, distance = (
        rides.follow(CITY.graph, text[1], text[3:])[-1],
        rides.distances_to(text[2], rides.leading_to(CITY.graph)),
    )
    return [turn for turn, there in CITY.graph[corner].items() if distance.get(there, 99) < distance[corner]]


@pytest.mark.parametrize(
    ("testbed", "perfect"),
    [
        (STAR, reciting(STAR)),
        (GROUP, multiplying),
        (SUMS, reciting(SUMS)),
        (FAMILIES, naming_a_family),
        (CITY, driving),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_every_metric_is_full_for_a_perfect_player_and_low_for_a_random_one(testbed, perfect):
    best = measure(scripted(testbed, perfect), testbed)
    full = {key: value for key, value in best.items() if key != "task/unseen"}
    assert full == {key: float("first_fault" not in key) for key in full}
    generator = torch.Generator().manual_seed(0)
    worst = measure(
        lambda texts: (5 * torch.rand(len(texts), len(testbed.vocabulary), generator=generator)).softmax(-1), testbed
    )
    assert worst.keys() == best.keys() and all(
        value < 0.3 or key == "task/first_fault/1" for key, value in worst.items()
    )


def test_only_a_player_that_generalises_names_unseen_families():
    rows = [each.words for each in FAMILIES.examples(False)]
    recalled = scripted(FAMILIES, lambda text: [row[len(text)] for row in rows if row[: len(text)] == text])
    assert measure(recalled, FAMILIES) == {"task/coherent": 1, "task/coherent_families": 1, "task/unseen": 0}
    assert measure(scripted(FAMILIES, naming_a_family), FAMILIES)["task/unseen"] == pytest.approx(0.1, abs=0.08)


def test_steps_to_converge_is_the_first_validation_at_90_percent():
    logged = [{}]
    for step, coherent in enumerate([0, 0.89, 0.9, 0.5, 1], 1):
        logged.append(convergence({"task/coherent": coherent}, logged[-1], step))
    assert logged[1:] == [{}, {}, *[{"task/steps_to_converge": 3}] * 3]


def test_guessing_the_arm_is_right_half_the_time():
    def first_arm(text):
        prompt = text[: text.index("=") + 1]
        edges = [word for word in prompt[1:-4] if word != "|"]
        return (
            [prompt[-3]]
            if text == prompt
            else [b for a, b in zip(edges[::2], edges[1::2], strict=True) if a == text[-1]][:1]
        )

    figures = measure(scripted(STAR, first_arm), STAR.model_copy(update={"test_size": 500}))
    assert figures["task/position/1"] == 1 and figures["task/exact"] == pytest.approx(0.5, abs=0.06)


def test_the_countdown_checker_names_the_first_fault():
    answers = {
        "6 * 4 = 24 | 3 - 1 = 2 | 24 / 2 = 12 </s>": None,
        "6 * 4 = 25 | 3 - 1 = 2 | 24 / 2 = 12 </s>": 1,
        "6 + 6 = 12 | 3 - 1 = 2 | 24 / 2 = 12 </s>": 1,
        "6 * 4 = 24 | 4 / 3 = 1 | 24 / 2 = 12 </s>": 2,
        "6 * 4 = 24 | 3 - 1 = 2 | 24 + 2 = 26 </s>": 3,
        "6 * 4 = 24 | 3 - 1 = 2 |": 3,
    }
    assert {text: puzzles.first_fault(["<s>", "6", "4", "3", "1", "12"], text.split()) for text in answers} == answers


@pytest.mark.parametrize(
    ("testbed", "problem"),
    [
        (STAR, lambda words: frozenset(zip(words[1:12:3], words[2:13:3], strict=True))),
        (GROUP, tuple),
        (SUMS, lambda words: words[5]),
        (FAMILIES, frozenset),
        (CITY, lambda words: tuple(words[1:3])),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_dataset_is_seeded_whole_and_disjoint_from_its_held_out_problems(tmp_path, testbed, problem):
    testbed.write(tmp_path)
    dataset, found = Dataset.open(str(tmp_path)), {}
    for split, counts in dataset.manifest.splits.items():
        rows = [Row(**dataset.shards(split)[number]) for number in range(counts.rows)]
        found[split] = [[testbed.vocabulary[token] for token in each] for row in rows for each in row.documents()]
    assert found["val"] == [each.words for each in testbed.examples(True)] and len(found["train"]) == 400
    assert not set(map(problem, found["train"])) & set(map(problem, found["val"]))
    assert found["val"] != [each.words for each in type(testbed)(**testbed.model_dump() | {"seed": 1}).examples(True)]


def test_a5s_labels_are_the_products_in_a_group_of_60():
    assert all([each.labels[-1]] == multiplying(each.words) for each in GROUP.examples(False))
    assert {multiplying(pair)[0] for pair in product(EVEN[:9], EVEN)} == set(EVEN) and len(EVEN) == 60
    assert len(set(map("".join, permutations("01234"))) - set(EVEN)) == 60


def test_streets_are_read_as_people_save_them_and_an_impossible_one_is_mapped(real_data):
    real = parse_streets((real_data / "manhattan/streets.csv").read_bytes(), "real")
    assert (len(real), sum(map(len, real.values()))) == (4579, 9705)
    clean = parse_streets(b"source,direction,target\na,N,b\nb,S,a\n", "clean")
    assert parse_streets("\ufeffTarget, Source,direction,name\r\nb,a,n,x\r\n\r\na, b,S,y".encode(), "saved") == clean
    for content, message in [
        (b"a,N,b", "first line must be"),
        (b"source,direction,target\na,N,b\na,N,c", "line 3: another"),
    ]:
        with pytest.raises(InputError, match=message):
            parse_streets(content, "broken")
    with pytest.raises(InputError, match=r"data.testbed.streets: /nowhere.csv cannot be read"):
        next(Manhattan(name="manhattan", streets="/nowhere.csv").examples(True))
    drawn = implied_map(clean, [["<s>", "@a", "@b", "N", "E", "S", EOS]])
    assert (drawn.used, drawn.impossible, len(drawn.unused)) == ([[0, -0.5, 0, 0.5]], [[0, 0.5, 0.7, 0.5]], 1)


@pytest.mark.soak
def test_a_run_logs_its_task_at_any_layout_and_the_report_draws_it(tmp_path):
    def job(testbed, settings=""):
        return Job(
            tmp_path / testbed.name,
            None,
            f"data.testbed='{testbed.model_dump_json()}' objectives.nextlat=on {settings}",
        )

    star, group, city = job(STAR, "train.steps=6"), job(GROUP), job(CITY)
    sharded = star.but("parallel.tp=2", tmp_path / "sharded")
    train(star, group, city)
    train(sharded)
    ours, theirs = (
        {key: value for key, value in each.metrics()[-1].items() if "task/" in key} for each in (sharded, star)
    )
    assert ours == theirs and "task/exact" in ours and {"task/rnn", "task/transformer/6"} <= set(group.metrics()[-1])
    assert StreetMap.read(city.folder / "eval/street-map.json").impossible

    decoder, texts = (
        Decoder(star.folder),
        [each.words[: 3 + number] for number, each in zip(range(4), STAR.examples(True), strict=False)],
    )
    cached = ModelPredictor(decoder.network, STAR, 30)
    cached([text[:-1] for text in texts])
    torch.testing.assert_close(
        cached(texts), torch.cat([ModelPredictor(decoder.network, STAR, 30)([text]) for text in texts])
    )
    network, words = Decoder(group.folder).network, [EVEN[7], EVEN[30], EVEN[2], EVEN[51]]
    rnn, state = RecurrentPredictor(network, GROUP, 1), ModelPredictor(network, GROUP, 1).final([words[:1]])
    for end in range(1, 5):
        if end > 1:
            state = network.drafter.step(state, network.llama.embed_tokens(torch.tensor([GROUP.ids[words[end - 1]]])))
        torch.testing.assert_close(rnn.final([words[:end]]), state)
    with pytest.raises(InputError, match=r"data.testbed: .* was made with other settings"):
        star.but("data.testbed.seed=1").plan()

    command("report", star.folder, group.folder, city.folder, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(
        title in page for title in ("Accuracy by position", "Accuracy by length", "The map that manhattan rides on")
    )


def test_analyses_find_what_the_states_hold(tmp_path, text_data, teacher_run):
    job = Job(
        tmp_path,
        text_data,
        f"objectives.nextlat=on objectives.fsp_revlm=on teacher.path={teacher_run} validation.rows=1e4",
    )
    train(job)
    printed = command("analyse", tmp_path)
    plots = {plot.title: plot.curves for plot in Analysis.read(tmp_path / "eval/analysis.json").plots}
    assert f"Effective rank: {job.metrics()[-1]['val/effective_rank']:.1f} of 32" in printed
    assert plots["Linear probes"][""][1] < plots["Linear probes"][""][8] - 0.3
    bags = plots["Probes for the future bag of words"]
    assert (
        bags["the teacher's target"][2] >= bags["frequency alone"][2] and len(plots["The drafter as an RNN"]["RNN"]) > 8
    )
    assert "draft 2" in command("bench-decoding", tmp_path, "--max-new-tokens", 2, "--lengths", 2, "--temperatures", 0)
    command("report", tmp_path, "--out", tmp_path / "report.html")
    assert all(title in (tmp_path / "report.html").read_text() for title in [*plots, "probe loss, 8 ahead"])
    assert json.loads((tmp_path / "eval/analysis.json").read_text())["format"] == 1
