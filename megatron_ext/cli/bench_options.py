"""Declares the options that `foresight bench` shares with the scripts in benchmarks/. It imports nothing heavy."""

from argparse import ArgumentParser

from .arguments import positive

ATTENTION = ["auto", "flash", "flash2", "flash3", "flash4", "varlen", "sdpa"]


def add_workload_options(parser: ArgumentParser) -> None:
    parser.add_argument("--size", choices=["small", "1.3b", "8b"], help="default: small on a CPU, 1.3b on a GPU")
    for name in ("layers", "vocab-size", "rows", "seq-len"):
        parser.add_argument(f"--{name}", metavar="N", type=positive, help="default: the size's own")
    parser.add_argument("--horizon", metavar="N", type=positive, default=2, help="where there is one; default: 2")
    parser.add_argument("--micro-batches", metavar="N", type=positive, default=1, help="of a step; default: 1")
    parser.add_argument("--repeats", metavar="N", type=positive, default=3, help="the best counts; default: 3")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--precision", choices=["bf16", "fp8", "fp32"], help="default: fp32 on a CPU, bf16 on a GPU")
    parser.add_argument("--attention", choices=ATTENTION, default="auto")
    parser.add_argument("--losses", choices=["auto", "triton", "torch"], default="auto")
    parser.add_argument("--recompute", choices=["none", "selective", "layer"], default="none")
    parser.add_argument("--compile", action="store_true")
