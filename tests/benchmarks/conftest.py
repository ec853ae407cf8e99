import json
import sys

import pytest


@pytest.fixture
def command_line(monkeypatch, tmp_path):
    """Sets a script's options, with its results in a fresh folder, and returns a reader of those."""

    def results():
        (path,) = tmp_path.glob("*.json")
        return json.loads(path.read_text())

    def set_options(*options):
        monkeypatch.setattr(sys, "argv", ["benchmark", "--results", str(tmp_path), *options])
        return results

    return set_options
