"""Scores each problem of the path-star, A5, Countdown and sibling discovery testbeds."""

import operator
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from random import Random

from data_pipeline.testbeds.base import BOS, EOS, Example
from data_pipeline.testbeds.puzzles import A5, Countdown, PathStar, Siblings

from .predictors import Predictor, complete, sampler

Figures = Iterator[tuple[str, float]]  # a metric is the mean of the figures under its name
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}


def path_in(prompt: list[str]) -> list[str]:
    """Return the path that the prompt asks for, found by walking back from the goal."""
    *edges, _, start, goal, _ = (word for word in prompt[1:] if word != "|")
    before, path = dict(zip(edges[1::2], edges[::2], strict=True)), [goal]
    while path[0] != start:
        path.insert(0, before[path[0]])
    return path


def path_star(predictor: Predictor, testbed: PathStar, examples: list[Example], seed: int) -> Figures:
    prompts = [each.words[: each.prompt] for each in examples]
    for prompt, output in zip(prompts, complete(predictor, testbed, prompts), strict=True):
        path = path_in(prompt)
        yield "exact", output[: len(path)] == path
        for place, node in enumerate(path):
            yield f"position/{place + 1}", output[place : place + 1] == [node]


def a5(predictor: Predictor, testbed: A5, examples: list[Example], seed: int, name: str = "transformer") -> Figures:
    """Extend the held-out sequences at random. One counts at a length if it is right at every position up to there."""
    random, length = Random(seed), max(testbed.length, testbed.test_length)
    texts = [each.words + random.choices(testbed.words(), k=length - len(each.words)) for each in examples]
    places, right = [list(range(5)) for _ in texts], [True] * len(texts)
    for end in range(1, length + 1):
        for row, guess in enumerate(predictor([text[:end] for text in texts]).argmax(-1).tolist()):
            places[row] = [int(texts[row][end - 1][place]) for place in places[row]]
            right[row] &= list(testbed.vocabulary[guess]) == list(map(str, places[row]))
            yield f"{name}/{end}", right[row]
            if end == testbed.test_length:
                yield name, right[row]


def first_fault(prompt: list[str], output: list[str]) -> int | None:
    """Return the first equation that is wrong or uses an unavailable number. The third must give the target."""
    left = Counter(prompt[1:5])
    for number in (1, 2, 3):
        a, sign, b, equals, result, end = [*output[6 * number - 6 : 6 * number], *[""] * 6][:6]
        formed = sign in OPERATIONS and result.isdecimal() and (equals, end) == ("=", EOS if number == 3 else "|")
        if not (formed and Counter([a, b]) <= left and OPERATIONS[sign](int(a), int(b)) == int(result)):
            return number
        left = left - Counter([a, b]) + Counter([result])
    return None if list(left) == [prompt[5]] else 3


def countdown(predictor: Predictor, testbed: Countdown, examples: list[Example], seed: int) -> Figures:
    prompts = [each.words[: each.prompt] for each in examples]
    for fault in map(first_fault, prompts, complete(predictor, testbed, prompts)):
        yield "solved", fault is None
        yield from ((f"first_fault/{number}", fault == number) for number in (1, 2, 3))


def siblings(predictor: Predictor, testbed: Siblings, examples: list[Example], seed: int) -> Figures:
    for output in complete(predictor, testbed, [[BOS]] * len(examples), sampler(seed)):
        families = [[*output[4 * part : 4 * part + 4], *[""] * 4][:4] for part in range(testbed.components)]
        coherent = [
            len(set(children) & set(graph.get(parent, ()))) == 3
            for (*children, parent), graph in zip(families, testbed.graphs, strict=True)
        ]
        yield "coherent", all(coherent)
        yield "coherent_families", sum(coherent) / len(coherent)
        yield "unseen", all(coherent) and testbed.holds_out(sorted(word for family in families for word in family))
