"""Computes the Manhattan testbed's metrics, following Vafa et al. 2024."""

from collections import defaultdict
from random import Random

from data_pipeline.testbeds.base import BOS, EOS, Example
from data_pipeline.testbeds.manhattan import Manhattan, Streets

from .predictors import Predictor, complete, sampler
from .puzzles import Figures

DETOUR = 0.75
MIN_PROB = 0.01  # the probability above which a model counts as allowing a turn
CONTINUATIONS = 4  # for each pair of routes


def follow(graph: Streets, origin: str, turns: list[str]) -> list[str]:
    """Return the corners that a ride passes, up to its first turn that is not a street."""
    corners = [origin]
    for turn in turns:
        if turn not in graph[corners[-1]]:
            break
        corners.append(graph[corners[-1]][turn])
    return corners


def is_valid(graph: Streets, ride: list[str]) -> bool:
    _, origin, destination, *turns, end = ride
    corners = follow(graph, origin, turns)
    return end == EOS and len(corners) == len(turns) + 1 and corners[-1] == destination


def leading_to(graph: Streets) -> dict[str, list[tuple[str, str]]]:
    """Map each corner to the (corner, turn) pairs that lead to it."""
    before = defaultdict(list)
    for source, turns in graph.items():
        for turn, target in turns.items():
            before[target].append((source, turn))
    return before


def distances_to(destination: str, before: dict[str, list[tuple[str, str]]]) -> dict[str, int]:
    distances, queue = {destination: 0}, [destination]
    for corner in queue:
        for source, _ in before[corner]:
            if source not in distances:
                distances[source] = distances[corner] + 1
                queue.append(source)
    return distances


def sampled_rides(predictor: Predictor, testbed: Manhattan, examples: list[Example], seed: int) -> list[list[str]]:
    prompts = [each.words[:3] for each in examples]
    outputs = complete(predictor, testbed, prompts, sampler(seed))
    return [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]


def manhattan(predictor: Predictor, testbed: Manhattan, examples: list[Example], seed: int) -> Figures:
    yield from _legal_turns(predictor, testbed, examples)
    yield from (("valid", is_valid(testbed.graph, ride)) for ride in sampled_rides(predictor, testbed, examples, seed))
    yield from _detours(predictor, testbed, examples, Random(seed))
    yield from _compression(predictor, testbed, examples[: -(-len(examples) // CONTINUATIONS)], seed)


def _padded(words: list[str], length: int) -> list[str]:
    return [*words, *[EOS] * length][:length]


def _legal_turns(predictor: Predictor, testbed: Manhattan, examples: list[Example]) -> Figures:
    """Check along held-out rides that the likeliest next word is a street, or the end at the destination."""
    rides = [each.words for each in examples]
    routes = [follow(testbed.graph, ride[1], ride[3:]) for ride in rides]
    for taken in range(max(map(len, routes))):
        best = predictor([_padded(ride, 3 + taken) for ride in rides]).argmax(-1).tolist()
        for ride, corners, word in zip(rides, routes, map(testbed.vocabulary.__getitem__, best), strict=True):
            if taken < len(corners):
                yield "legal", word in testbed.graph[corners[taken]] or (word == EOS and corners[taken] == ride[2])


def _detours(predictor: Predictor, testbed: Manhattan, examples: list[Example], random: Random) -> Figures:
    """A detour is a random street that leaves the destination within reach. Other turns are the model's likeliest."""
    graph, rides, before = testbed.graph, [each.words[:3] for each in examples], leading_to(testbed.graph)
    distances = [distances_to(ride[2], before) for ride in rides]
    for spare in range(testbed.seq_len - 5, -2, -1):  # turns that may follow this one
        best = predictor(rides).argmax(-1).tolist()
        for ride, distance, word in zip(rides, distances, map(testbed.vocabulary.__getitem__, best), strict=True):
            turns = graph[follow(graph, ride[1], ride[3:])[-1]]
            detours = [turn for turn, corner in turns.items() if distance.get(corner, spare + 1) <= spare]
            forced = detours and word != EOS and random.random() < DETOUR
            ride.append(EOS if ride[-1] == EOS else random.choice(detours) if forced else word)
    for ride in rides:
        yield "detour", EOS in ride and is_valid(graph, ride[: ride.index(EOS) + 1])


def _compression(predictor: Predictor, testbed: Manhattan, examples: list[Example], seed: int) -> Figures:
    """Check that what may follow one route may also follow another with the same last corner and destination."""
    random, before, firsts, seconds = Random(seed), leading_to(testbed.graph), [], []
    for ride in (each.words for each in examples):
        first = ride[: 3 + random.randint(1, max(1, (len(ride) - 4) // 2))]
        corner, turns = follow(testbed.graph, first[1], first[3:])[-1], list[str]()
        while before[corner] and len(turns) < len(first) - 3:
            corner, turn = random.choice(before[corner])
            turns.insert(0, turn)
        if len(second := [BOS, corner, first[2], *turns]) == len(first) and second != first and corner != first[2]:
            firsts += [first] * CONTINUATIONS
            seconds += [second] * CONTINUATIONS
    outputs = complete(predictor, testbed, firsts, sampler(seed, MIN_PROB))
    allowed = [True] * len(outputs)
    for taken in range(max(map(len, outputs), default=0)):
        probs = predictor([second + _padded(words, taken) for second, words in zip(seconds, outputs, strict=True)])
        for row, words in enumerate(outputs):
            allowed[row] &= taken >= len(words) or float(probs[row, testbed.ids[words[taken]]]) > MIN_PROB
    for start in range(0, len(allowed), CONTINUATIONS):
        yield "compression", all(allowed[start : start + CONTINUATIONS])
