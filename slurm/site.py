"""Loads the site file: the cluster's settings, which a recipe should not know. docs/slurm.md describes the keys."""

import re
import sys
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, field_validator

from data_pipeline.errors import InputError, about
from megatron_ext.config.recipe import Recipe
from megatron_ext.config.section import Count, Positive, Section, Size, parse_section
from megatron_ext.config.yaml_files import read_yaml
from megatron_ext.launch.world import fit_to_world
from megatron_ext.planning.estimate import Estimator
from megatron_ext.planning.hardware import DEFAULT_GPU, load_hardware
from megatron_ext.planning.layouts import on_gpus

DEFAULT_FILE = "~/.config/foresight/site.yaml"


def one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("an #SBATCH line cannot hold a line break or another control character")
    return text


def minutes_in(time: str) -> float:
    """Return the minutes in a time in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError(f"it should be a time as Slurm writes it, such as 24:00:00 or 2-00:00:00, not {time!r}")
    days, _, clock = time.rpartition("-")
    numbers = [int(part) for part in clock.split(":")]
    units = (60, 1, 1 / 60) if days or len(numbers) == 3 else (1, 1 / 60)
    return 1440 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))


Line = Annotated[str, AfterValidator(one_line)]


class Site(Section):
    account: Line | None = None
    partition: Line | None = None
    gpus_per_node: Count = 8
    ranks_per_node: Size | None = None  # by default one for each GPU
    gpu: str = DEFAULT_GPU  # the table of constants by which a layout is chosen
    gpu_type: Line | None = None  # Slurm's name for them, as in --gpus-per-node=h100:8
    gpu_gb: Positive | None = None
    cpus_per_rank: Size = 8
    memory: Line | None = None
    time: str = "24:00:00"
    warning_seconds: Size = 600
    retries: Count = 3
    setup: str | None = None
    program: str = str(Path(sys.executable).with_name("foresight"))
    sbatch: list[Line] = []  # for the jobs that train, or that have GPUs
    # These apply to the jobs that need no GPU.
    cpu_partition: Line | None = None
    cpu_cores: Size = 16
    cpu_memory: Line | None = None
    cpu_sbatch: list[Line] = []
    prepare_jobs: Size = 32
    evaluation_gpus: Count = 1
    evaluation_server: str | None = None  # a command that serves $MODEL on $PORT

    @field_validator("time")
    @classmethod
    def _is_a_time(cls, time: str) -> str:
        minutes_in(time)
        return time

    @property
    def node_ranks(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @cached_property
    def estimator(self) -> Estimator:
        hardware = load_hardware(self.gpu).with_memory(self.gpu_gb)
        return Estimator(hardware.model_copy(update={"gpus_per_node": self.node_ranks}))

    def nodes(self, recipe: Recipe) -> int:
        return -(-recipe.parallel.ranks // self.node_ranks)

    def fit(self, recipe: Recipe, nodes: int | None) -> Recipe:
        """Return the recipe with its layout fixed. Without `parallel.dp` or a node count, there is one replica."""
        layout = recipe.parallel
        if nodes:
            if (dp := nodes * self.node_ranks / (layout.tp * layout.pp)) % 1:
                raise InputError(
                    f"--nodes: {nodes} x {self.node_ranks} ranks are no multiple of parallel.tp x parallel.pp "
                    f"({layout.tp} x {layout.pp}); change one"
                )
            if self.gpus_per_node and layout.device != "cpu":
                recipe = on_gpus(recipe, nodes * self.node_ranks, self.estimator)
            else:
                recipe = recipe.changed(parallel={"dp": int(dp)})
            layout = recipe.parallel
        if layout.device == "cuda" and not self.gpus_per_node:
            raise InputError("parallel.device: the site has no GPUs; use cpu, or set the site's gpus_per_node")
        if layout.ranks > self.node_ranks and (layout.ranks % self.node_ranks or self.node_ranks % layout.tp):
            raise InputError(
                f"parallel: dp {layout.replicas} x tp {layout.tp} x pp {layout.pp} does not fit nodes of "
                f"{self.node_ranks} ranks; it must fill whole nodes, and tp must divide a node"
            )
        return fit_to_world(recipe, layout.ranks, self.gpus_per_node)


def load_site(file: Path | None) -> Site:
    if file is None:
        default = Path(DEFAULT_FILE).expanduser()
        return load_site(default) if default.exists() else Site()
    with about(f"site file {file}"):
        site = parse_section(Site, read_yaml(file) or {})
        if site.warning_seconds >= 60 * minutes_in(site.time) > 0:
            raise InputError("warning_seconds: that is longer than `time`, so a job would stop at once; lower it")
        if 0 < site.gpus_per_node < site.node_ranks:
            raise InputError("ranks_per_node: that is more than gpus_per_node; lower it")
        if bad := [option for option in site.sbatch + site.cpu_sbatch if not re.match(r"--[a-z-]+(=|$)", option)]:
            raise InputError(f"sbatch: {bad[0]!r} should look like --qos=high or --exclusive")
    return site
