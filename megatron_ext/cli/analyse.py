"""Runs `foresight analyse`."""

from argparse import Namespace

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from megatron_ext.eval.analysis.probes import FARTHEST, analyse_run
from megatron_ext.eval.models import Model
from megatron_ext.eval.scores import ANALYSIS, Analysis

from ..objectives.accumulator import effective_rank


def analyse(arguments: Namespace) -> None:
    model = Model.named(str(arguments.source))
    if model.run is None or model.checkpoint is None:
        raise InputError(f"{arguments.source} is no run, so it has no validation data to analyse it on")
    plots, gram = analyse_run(model.run, model, arguments.tokens)
    model.run.scores.mkdir(exist_ok=True)
    file = model.run.scores / ANALYSIS
    analysis = Analysis(weights=model.weights, step=model.checkpoint.record.step, plots=plots)
    write_file(file, analysis.model_dump_json().encode())
    print(f"Effective rank: {effective_rank(gram):.1f} of {len(gram)}")
    for plot in plots[1:]:
        for name, curve in plot.curves.items():
            shown = "  ".join(f"{x:g}: {y:.3f}" for x, y in curve.items() if x in (1, 2, 4, 8, 12, FARTHEST))
            print(f"{plot.title}{f', {name}' if name else ''} ({plot.up}, by {plot.across})\n  {shown}")
    print(f"Wrote {file}; `foresight report` draws it")
