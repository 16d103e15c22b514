"""Which layers each pipeline stage holds."""

from itertools import accumulate, pairwise


def split_layers(layers: int, stages: int, last_stage_extra: float = 0) -> list[range]:
    """Even out the stages' work, given the last stage's other work in layers.

    Each stage gets a layer while there are any, and ties go to the earlier stage.
    """
    counts = [int(stage < layers) for stage in range(stages)]
    for _ in range(layers - stages):
        counts[min(range(stages), key=lambda stage: counts[stage] + last_stage_extra * (stage == stages - 1))] += 1
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
