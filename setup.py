"""Maps folders to packages. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# These names are too common to claim at the top level.
NESTED = {f"megatron_ext.{folder}": folder for folder in ("eval", "recipes", "slurm")}
NESTED |= {f"megatron_ext.eval.{name}": f"eval/{name}" for name in find_packages("eval")}

setup(
    packages=[*find_packages(include=["data_pipeline*", "megatron_ext*"]), *NESTED],
    package_dir={"data_pipeline": "data_pipeline", "megatron_ext": "megatron_ext", **NESTED},
    package_data={
        "data_pipeline": ["py.typed"],
        "megatron_ext": ["py.typed"],
        "megatron_ext.planning": ["gpus/*.yaml"],
        "megatron_ext.eval.report": ["*.html"],
        "megatron_ext.recipes": ["*/*.yaml"],
        "megatron_ext.slurm": ["*.sbatch"],
    },
)
