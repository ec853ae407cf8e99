"""Imports every public package after torch, with warnings as errors, and prints what that took as JSON."""

import importlib
import json
import pkgutil
import sys
import time
import warnings

import torch  # noqa: F401

if __name__ == "__main__":
    warnings.simplefilter("error")
    before, start = set(sys.modules), time.perf_counter()
    core = importlib.import_module("parallel_core")
    names = [f"parallel_core.{module.name}" for module in pkgutil.iter_modules(core.__path__) if module.ispkg]
    for name in ("parallel_kernels", *names):
        importlib.import_module(name)
    seconds = time.perf_counter() - start
    ours = {"parallel_core", "parallel_kernels", *sys.stdlib_module_names}
    loaded = {
        name.split(".")[: 2 if name.startswith("torch.") else 1][-1] for name in set(sys.modules) - before
    }
    print(json.dumps({"seconds": round(seconds, 3), "also loaded": sorted(loaded - ours)}))
