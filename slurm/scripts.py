"""Renders the sbatch scripts for a recipe's jobs."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from data_pipeline.errors import InputError
from megatron_ext.config.recipe import Recipe
from megatron_ext.runs.directory import RunDirectory

from .site import Site, one_line

BESIDE = "evaluate-beside.sbatch"  # the training job queues it for each chosen checkpoint


@dataclass(frozen=True)
class Script:
    name: str
    text: str
    summary: str


@dataclass(frozen=True)
class Scripts:
    """Builds one submission's scripts. `folder` holds the scripts, their logs and the pinned recipe."""

    site: Site
    recipe: Recipe
    folder: Path

    def data(self, jobs: int) -> list[Script]:
        make = ("data", "make", RunDirectory(self.folder).recipe_file)
        share = f'{self._foresight(*make)} --rank "$SLURM_ARRAY_TASK_ID" --ranks {jobs}'
        array = self._single_task("tokenize", "Tokenizes one share of the sources.", share, array=f"0-{jobs - 1}")
        return [array, self._single_task("merge", "Packs the shares into datasets.", self._foresight(*make))]

    def training(self, phase: str) -> Script:
        site, layout = self.site, self.recipe.parallel
        per_node = min(layout.ranks, site.node_ranks)
        resources = {
            "partition": site.partition,
            "nodes": site.nodes(self.recipe),
            "ntasks-per-node": per_node,
            "gpus-per-node": self._gpus(per_node * (layout.device == "cuda")),
            "cpus-per-task": site.cpus_per_rank,
            "mem": site.memory,
        }
        # A single task does not count as a group of ranks, so the command then starts its one rank itself.
        srun = f"srun --kill-on-bad-exit=1 --cpus-per-task={site.cpus_per_rank}"
        command = f"{srun} {self._foresight('train', RunDirectory(self.folder).recipe_file, '--only', phase)}"
        if phase == "student" and self.recipe.evaluation.tasks and self.recipe.evaluation.every:
            command += f" --evaluate-with {shlex.quote(str(self.folder / BESIDE))}"
        about = "Trains the teacher." if phase == "teacher" else "Trains the model."
        return self._render("teacher" if phase == "teacher" else "train", about, command, resources, saves=True)

    def export(self) -> Script:
        return self._single_task("export", "Writes the model to hf/.", self._foresight("export", self.recipe.run_dir))

    def evaluation(self) -> Script:
        gpus = min(self.site.evaluation_gpus, self.site.gpus_per_node)
        server = [f"--server-command={self.site.evaluation_server}"] if self.site.evaluation_server else []
        command = self._foresight("eval", RunDirectory(self.folder).recipe_file, "--waiting", *server)
        return self._single_task("evaluate", "Evaluates the checkpoints that wait for it.", command, gpus=gpus)

    def report(self) -> Script:
        command = self._foresight("report", self.recipe.run_dir, "--out", f"{self.recipe.run_dir}/report.html")
        return self._single_task("report", "Writes report.html.", command)

    def _gpus(self, count: int) -> str | None:
        return ":".join(filter(None, [self.site.gpu_type, str(count)])) if count else None

    def _foresight(self, *arguments: object) -> str:
        return shlex.join([self.site.program, *map(str, arguments)])

    def _single_task(self, name: str, about: str, command: str, array: str | None = None, gpus: int = 0) -> Script:
        site = self.site
        resources = {
            "partition": site.partition if gpus else (site.cpu_partition or site.partition),
            "array": array,
            "ntasks": 1,
            "gpus-per-node": self._gpus(gpus),
            "cpus-per-task": gpus * site.cpus_per_rank if gpus else site.cpu_cores,
            "mem": site.memory if gpus else site.cpu_memory,
        }
        return self._render(name, about, command, resources, saves=False)

    def _render(self, name: str, about: str, command: str, resources: Mapping[str, object], saves: bool) -> Script:
        site, run_dir = self.site, Path(self.recipe.run_dir)
        options = {
            "job-name": f"{run_dir.name}-{name}",
            "account": site.account,
            **resources,
            "time": site.time,
            "signal": f"B:USR1@{site.warning_seconds}",
            "output": _log_pattern(self.folder, f"{name}-{'%A_%a' if resources.get('array') else '%j'}.log"),
        }
        directives = [_directive(key, str(value)) for key, value in options.items() if value is not None]
        more = site.sbatch if saves or resources.get("gpus-per-node") else site.cpu_sbatch
        directives += [_directive(*option.removeprefix("--").split("=", 1)) for option in more]
        templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
        templates.filters["quote"] = lambda path: shlex.quote(str(path))
        text = templates.from_string(Path(__file__).with_name("job.sbatch").read_text()).render(
            directives=directives,
            about=about,
            name=name,
            run_dir=run_dir,
            folder=self.folder,
            working_dir=Path.cwd(),
            retries=site.retries,
            patience=site.warning_seconds - min(60, site.warning_seconds // 2),
            setup=site.setup and site.setup.strip(),
            command=command,
            saves=saves,
        )
        summary_keys = ("array", "nodes", "gpus-per-node", "cpus-per-task")
        sizes = [f"{key} {resources[key]}" for key in summary_keys if resources.get(key)]
        return Script(name, text, f"{about} ({', '.join(sizes)})")


def _directive(key: str, value: str | None = None) -> str:
    """Format an option for sbatch's own parser, which knows double quotes and backslashes and expands nothing."""
    if value is None:
        return f"--{key}"
    try:
        escaped = one_line(value).replace("\\", "\\\\").replace('"', '\\"')
    except ValueError as error:
        raise InputError(f"{value!r}: {error}; rename it") from None
    return f"--{key}={value}" if shlex.quote(value) == value else f'--{key}="{escaped}"'


def _log_pattern(folder: Path, name: str) -> str:
    if "\\" in str(folder):
        raise InputError(f"run_dir: Slurm cannot write logs under a path with a backslash, as {folder} has; rename it")
    return f"{str(folder).replace('%', '%%')}/{name}"
