"""Shows that the tests execute every line that only a GPU takes, but for those that `docs/limits.md` lists.

`make test` records coverage into the folder that `GPU_LINES` names, and then runs this module. The lines that count
are all those of the files below, and of every function elsewhere that reads the device's record or calls CUDA.
"""

import ast
import os
import re
import sys
from functools import cache
from pathlib import Path

import coverage

ROOT = Path(__file__).parents[2]
GPU_FILES = (
    "parallel_core/attention/kernels/*.py",
    "parallel_core/attention/mask.py",
    "parallel_core/attention/vendor.py",
    "parallel_core/backends/grouped_matmul.py",
    "parallel_core/backends/vendor/fla.py",
    "parallel_core/_devices.py",
    "parallel_core/_geometry/packing.py",
    "kernels/parallel_kernels/_triton/*.py",
    "kernels/parallel_kernels/hardware.py",
    "kernels/parallel_kernels/projection.py",
)
_ASKS = re.compile(r"capabilities\(|torch\.cuda|\.is_cpu|on_host\(|'cuda'|_GPU_BACKEND|_by_dot\(")


@cache
def is_recorded(test_file):
    """Recording makes Python up to three times slower, so it is spent on the tests that may take a GPU's route."""
    folders = ("attention", "backends", "base", "comm", "gpu_route", "kernels")
    return test_file.parent.name in folders or bool(re.search(r"pretending|cuda", test_file.read_text()))


def recorder(folder):
    sources = [f"{ROOT}/parallel_core/*", f"{ROOT}/kernels/*"]
    return coverage.Coverage(
        data_file=f"{folder}/lines", data_suffix=True, include=sources, config_file=False
    )


def gpu_functions(path):
    whole = any(path.match(pattern) for pattern in GPU_FILES)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef) and (whole or _ASKS.search(ast.unparse(node))):
            yield node.name, range(node.body[0].lineno, node.end_lineno + 1)


def missed(folder):
    """The lines that never ran, by `file:function`, and the number of all that count."""
    recorded, found, total = recorder(folder), {}, 0
    recorded.combine([folder])
    recorded.exclude("raise NotImplementedError")
    for path in sorted([*ROOT.glob("parallel_core/**/*.py"), *ROOT.glob("kernels/**/*.py")]):
        _, statements, _, missing, _ = recorded.analysis2(str(path))
        for name, lines in gpu_functions(path):
            total += sum(line in lines for line in statements)
            if never := [line for line in missing if line in lines]:
                found[f"{path.name}:{name}"] = never
    return found, total


def main():
    found, total = missed(os.environ["GPU_LINES"])
    listed = set(re.findall(r"`(\w+\.py:\w+)`", (ROOT / "docs/limits.md").read_text()))
    print(f"Of {total} lines on the route of a GPU, {sum(map(len, found.values()))} never ran.")
    for name in sorted(found.keys() - listed):
        print(f"{name}: test lines {found[name]}, or list the function in docs/limits.md.")
    for name in sorted(listed - found.keys()):
        print(f"{name} now runs whole. Take it out of docs/limits.md.")
    sys.exit(found.keys() != listed)


if __name__ == "__main__":
    main()
