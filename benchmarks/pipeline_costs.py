"""What an online teacher adds to a stage, and the cost model's shares of a pipeline against measured ones.

python benchmarks/pipeline_costs.py [--stages 3] [the options of `foresight bench`]
"""

import argparse
from dataclasses import replace

from megatron_ext.cli.arguments import add_workload_options
from megatron_ext.cli.bench import workload_from
from megatron_ext.config.layout import PipelineLayout
from megatron_ext.planning.bench.measure import best_seconds
from megatron_ext.planning.bench.table import choose, describe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--stages", type=int, default=3)
    parser.set_defaults(layers=12, vocab_size=4096, rows=2, repeats=9)
    arguments = parser.parse_args()
    online = replace(workload_from(arguments), chosen=choose("nextlat+fsp_revlm", 1))
    print(describe(online))

    teacher = online.build(PipelineLayout(), online.cost.split(PipelineLayout())).encoders["teacher"]
    batch = online.batch()
    works = {
        "online": online.stage(),
        "given": replace(online, online_teacher=False).stage(),
        "alone": lambda: teacher.states(batch),
    }
    seconds = best_seconds(works, online.device, arguments.repeats)
    print(
        f"An online teacher adds {(seconds['online'] - seconds['given']) / seconds['alone']:.2f}x its own forward pass."
    )

    routes = [PipelineLayout(rank, arguments.stages) for rank in range(arguments.stages)]
    seconds = best_seconds(
        {pipeline.rank: online.stage(pipeline) for pipeline in routes}, online.device, arguments.repeats
    )
    loads = online.cost.by_rank(online.cost.split(routes[0]), routes[0])
    for rank, load in enumerate(loads):
        modelled, measured = load / sum(loads), seconds[rank] / sum(seconds.values())
        print(f"stage {rank}: {modelled:.1%} by the cost model, {measured:.1%} measured")


if __name__ == "__main__":
    main()
