"""Writes a report: one HTML page, with its tables beside it."""

from importlib import resources
from pathlib import Path

import jinja2

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError

from . import charts, formats, tables
from .groups import cautions, group_records
from .runs import find_decodings, find_records

MARK = '<meta name="generator" content="Foresight">'


def write_report(paths: list[Path], out: Path) -> list[str]:
    """Write the page and its tables, and return its cautions."""
    if out.suffix != ".html":
        raise InputError(f"--out: {out} should end in .html")
    files = [out, *(out.with_suffix(suffix) for suffix in (".md", ".csv", ".tex"))]
    is_report = out.is_file() and MARK.encode() in out.read_bytes()
    if not is_report and (taken := [file for file in files if file.exists()]):
        raise InputError(f"--out: {taken[0]} exists and is no earlier report's; choose another name")

    records = find_records(paths)
    groups, decodings = group_records(records), find_decodings(paths, records)
    main = [*tables.best_settings(groups), *tables.results(groups), *tables.by_source(groups)]
    warnings = cautions(groups)
    others = [*tables.diversity(groups), *tables.decoding(decodings), *tables.speed(groups)]
    sections = {
        "Losses": charts.losses(groups),
        "Benchmarks": charts.benchmarks(groups),
        "Testbeds": charts.testbeds(groups),
        "Analyses": charts.analyses(groups),
        "Auxiliary terms": charts.terms(groups),
        "Drafts": charts.acceptance(decodings),
    }
    examples = [
        (f"{group.first.name}: {score.task}, temperature {score.settings['temperature']:g}", score.examples)
        for group in groups
        for score in tables.latest_scores(group.first).values()
        if score.examples
    ]
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = templates.from_string(resources.files(__package__).joinpath("page.html").read_text())
    page = template.render(main=main, others=others, cautions=warnings, sections=sections, examples=examples)
    every = [*main, *others]
    texts = page, formats.markdown(every, warnings), formats.comma_separated(every), formats.latex(every, warnings)
    out.parent.mkdir(parents=True, exist_ok=True)
    for file, text in zip(files, texts, strict=True):
        write_file(file, text.encode(errors="replace"))
    return warnings
