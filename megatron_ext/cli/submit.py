"""Runs `foresight submit` and `foresight study --submit`."""

from argparse import Namespace

from megatron_ext.slurm.site import load_site
from megatron_ext.slurm.submit import submit_recipe, submit_study

from ..jobs.recipes import load_recipe
from ..jobs.study import load_study


def submit(arguments: Namespace) -> None:
    site = load_site(arguments.site)
    recipe = site.fit(load_recipe(arguments.recipe, arguments.overrides), arguments.nodes)
    submit_recipe(site, recipe, arguments.dry_run)


def submit_a_study(arguments: Namespace) -> None:
    site = load_site(arguments.site)
    study = load_study(arguments.recipe, arguments.overrides, lambda recipe: site.fit(recipe, arguments.nodes))
    submit_study(site, study, arguments.dry_run)
