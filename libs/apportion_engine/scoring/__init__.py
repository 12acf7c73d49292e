"""Choosing nodes and devices, with Numba on the CPU or CuPy on a GPU. The two decide alike, bit for bit.

Nothing here loads either library until a path is chosen.
"""

from functools import cache
from typing import Literal

from apportion.errors import BadInputError

Scoring = Literal["auto", "cpu", "gpu"]
Path = Literal["cpu", "gpu"]

GPU_FROM_NODES = 5000
"""From where `auto` times a GPU against the CPU. Below, scoring is too small a part of a round to be worth a device."""


def choose(scoring: Scoring, nodes: int) -> Path:
    """Under `auto`, a GPU has yet to prove faster."""
    if scoring == "gpu" and (problem := gpu_problem()):
        raise BadInputError(f"cannot score on a GPU: {problem}. Use --scoring auto or cpu.")
    if scoring == "auto":
        return "gpu" if nodes >= GPU_FROM_NODES and not gpu_problem() else "cpu"
    return scoring


def describe_choice(scoring: Scoring, nodes: int) -> str:
    path = {"cpu": "scoring on the CPU with Numba", "gpu": "scoring on the GPU with CuPy"}[choose(scoring, nodes)]
    if scoring != "auto":
        return path
    if nodes < GPU_FROM_NODES:
        return f"{path} (auto: a GPU is tried from {GPU_FROM_NODES:,} nodes in a shard)"
    return (
        f"{path} (auto: {gpu_problem()})" if gpu_problem() else f"{path} wherever it proves faster than the CPU (auto)"
    )


def warm_up(scoring: Scoring) -> None:
    """Compile or load the kernels now, so that no round waits for them. The CPU's are needed whatever the choice.

    `auto` leaves the GPU alone, and all its memory to jobs, until a shard is large enough to use it.
    """
    path = choose(scoring, nodes=0)
    from apportion_engine.scoring.rehearsal import rehearse

    rehearse("cpu")
    if path == "gpu":
        rehearse("gpu")


@cache
def gpu_problem() -> str | None:
    """Why no GPU can be used, if that is so."""
    try:
        from apportion_engine.scoring import gpu

        gpu.compiled()
    except ModuleNotFoundError:
        return "CuPy is not installed (it comes with the extra cuda12 or cuda13)"
    except Exception as error:  # CuPy's driver, runtime and compiler errors share no narrower base.
        return f"no usable CUDA device ({first_line(error)})"
    return None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
