import json
import os
import subprocess
import sys

from tests.harness.launch import ROOT


def test_importing_every_package_warns_of_nothing_and_loads_only_required_dependencies():
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    command = [sys.executable, ROOT / "tests/package/imports.py"]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
    assert set(json.loads(run.stdout)["also loaded"]) <= {"einops", "numpy", "safetensors", "xxhash"}
