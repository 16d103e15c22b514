"""Chooses how many tokens each cycle drafts. Nothing here reads a clock, so a seed fixes the output."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

LEVELS = 8  # of the drafter's confidence
DECAY = 0.98  # how much of its counts the estimate keeps from one cycle to the next
FIRST_PROBE, LAST_PROBE = 12, 128  # cycles between tries, while drafts do not pay


class DraftLengthPolicy:
    """This policy drafts a fixed length, and counts the drafts that were tried and accepted."""

    uses_confidence = False  # whether `goes_on` needs the drafter's confidence

    def __init__(self, length: int) -> None:
        self.length = length
        self.cycles = 0  # summed over the rows
        self.tried, self.accepted = Counter[int](), Counter[int]()  # by depth; tried if all before it were accepted

    def plan(self, binding: bool) -> int:
        """Return the most tokens that this cycle may draft or, if `binding`, the number that it will draft."""
        return self.length

    def goes_on(self, confidences: list[float]) -> bool:
        """Return whether to draft another token, given each row's confidence in the one just drafted."""
        return True

    def learn(self, drafted: int, kept: list[int]) -> None:
        self.cycles += len(kept)
        for count in kept:
            self.tried.update(range(1, min(count + 1, drafted) + 1))
            self.accepted.update(range(1, count + 1))


class AdaptiveDraftLength(DraftLengthPolicy):
    """This policy keeps drafting while the expected extra tokens are worth their time, at the best throughput."""

    uses_confidence = True

    def __init__(self, costs: Sequence[float]) -> None:
        """`costs` holds the time of a whole cycle for each draft length, starting at 0."""
        super().__init__(len(costs) - 1)
        self.costs = costs
        # Count [accepted, tried] for first and deeper tokens, and how far each confidence level beats that mean.
        self.by_depth = [[1.4, 2.0], [3.5, 5.0]]
        self.by_confidence = [[0.0, 10.0] for _ in range(LEVELS)]
        self.idle, self.patience = 0, FIRST_PROBE
        self.levels: list[list[int]] = []  # in this cycle, by depth and row
        self.alive: list[float] = []  # each row's probability that all its drafts so far will be accepted
        self.probs, self.throughput = (0.0, 0.0), 0.0

    def plan(self, binding: bool) -> int:
        first, deeper = (accepted / tried for accepted, tried in self.by_depth)
        self.probs = first, deeper
        tokens, throughputs = 1.0, [1 / self.costs[0]]
        for length, cost in enumerate(self.costs[1:]):
            tokens += first * deeper**length
            throughputs.append(tokens / cost)
        self.throughput, self.levels = max(throughputs), []
        if best := throughputs.index(self.throughput):
            self.idle = 0
            return best if binding else self.length
        self.idle += 1
        if self.idle < self.patience:
            return 0
        self.idle, self.patience = 0, min(2 * self.patience, LAST_PROBE)
        return min(2, self.length)

    def goes_on(self, confidences: list[float]) -> bool:
        depth, levels = len(self.levels), [min(int(LEVELS * each), LEVELS - 1) for each in confidences]
        probs = [self.probs[depth > 0] + self.by_confidence[each][0] / self.by_confidence[each][1] for each in levels]
        before = self.alive if depth else [1.0] * len(levels)
        self.alive = [alive * min(1, max(0, prob)) for alive, prob in zip(before, probs, strict=True)]
        self.levels.append(levels)
        alive, gain = fmean(self.alive), 0.0
        for cost in self.costs[depth + 2 :]:
            alive *= self.probs[1]
            gain += alive
            if gain > self.throughput * (cost - self.costs[depth + 1]):
                return True
        return False

    def learn(self, drafted: int, kept: list[int]) -> None:
        super().learn(drafted, kept)
        for counts in self.by_depth if drafted else ():
            counts[:] = (DECAY * each + (1 - DECAY) * prior for each, prior in zip(counts, (0.5, 1), strict=True))
        for row, count in enumerate(kept):
            for depth in range(min(count + 1, drafted)):
                accepted = depth < count
                mean, level = self.by_depth[depth > 0], self.by_confidence[self.levels[depth][row]]
                mean[:] = mean[0] + accepted, mean[1] + 1
                level[:] = level[0] + accepted - self.probs[depth > 0], level[1] + 1
