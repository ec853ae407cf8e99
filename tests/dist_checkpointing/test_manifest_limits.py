"""The manifest's parser, on texts made to be costly or wrong. `make test-all` fuzzes for longer."""

import json
import random
import resource
import time
import tracemalloc
from pathlib import Path

import pytest

import parallel_core as pc
from parallel_core.dist_checkpointing import manifest
from tests.harness.sampling import ALL

MUTATIONS = 100_000 if ALL else 1500
SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("version-*/manifest.json"))]
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    2**31,
    2**59,
    2**64,
    0.5,
    1e308,
    "",
    "F32",
    "\ud800",
    [],
    {},
    [[]],
    [2**59] * 32,
]


def parse(data):
    try:
        return manifest.parse_manifest(data, Path("manifest.json"))
    except pc.CheckpointError as error:
        return str(error)


def with_tiling(shape, pieces):
    values = json.loads(SAMPLES[0])
    values["files"][0]["bytes"] = 2**59
    values |= {"tensors": {"x": {"dtype": "U8", "shape": shape, "tiling": 0}}, "tilings": [pieces]}
    return json.dumps(values | {"checksum": manifest.checksum_of(values)}, separators=(",", ":")).encode()


def filled(item, brackets="[]"):
    def make(count):
        items = ",".join(item.replace("#", str(number + 999)) for number in range(count))
        return f'{SAMPLES[0].decode().rstrip()[:-1]},"checksum":0,"x":{brackets[0]}{items}{brackets[1]}}}'.encode()

    return make


COSTLY = {
    "rows": lambda count: with_tiling([count, 300], [[0, [at, 0], [1, 300]] for at in range(count)]),
    "corners": lambda count: with_tiling(
        [count] + [4] * 7, [[0, [at] + [1] * 7, [1] + [2] * 7] for at in range(count)]
    ),
    "lists": filled("[[[[]]]]"),
    "dicts": filled('{"#":{}}'),
    "keys": filled('"#":"#"', "{}"),
    "strings": filled('"#"'),
    "wide": filled('"\\ud83d\\ude00' + "x" * 999 + '"'),
    "unescaped": filled('"\U0001f600' + "\x7f" * 999 + '"'),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_the_limit_bounds_the_memory(monkeypatch, kind):
    monkeypatch.setattr(manifest, "MAX_PARSED_BYTES", limit := 2 << 20)
    count = 16
    while manifest.size_fault(COSTLY[kind](larger := count * 5 // 4)) is None:
        count = larger
    assert "MiB to parse" in parse(COSTLY[kind](larger))
    data = COSTLY[kind](count)
    tracemalloc.start()
    try:
        parsed, peak = parse(data), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit
    assert kind != "rows" or len(parsed.index.pieces("x")) == count


def mutated(draw):
    text = draw.choice(SAMPLES)
    if draw.random() < 0.3:
        at = draw.randrange(len(text))
        noise = draw.choice([draw.randbytes(2), b"9" * 5000, b"[" * 5000, text[:at], b""])
        return text[:at] + noise + text[at + draw.choice([0, 1, 50, len(text)]) :]
    values = json.loads(text)
    for _ in range(draw.randint(1, 3)):
        parent, key = values, draw.choice([*values, "files", "tensors", "tilings"])
        while isinstance(node := parent[key], list | dict) and node and draw.random() < 0.85:
            parent, key = node, draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        larger = [node * 200] if isinstance(node, list) and len(json.dumps(node)) < 2000 else []
        parent[key] = json.loads(json.dumps(draw.choice([*ODD, *larger * 4])))
    return json.dumps(values | {"checksum": manifest.checksum_of(values)}).encode()


def test_a_fuzzed_manifest_gives_our_error_within_a_cap_on_memory_and_time():
    limits, accepted = resource.getrlimit(resource.RLIMIT_AS), 0
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20), limits[1]))
    try:
        for seed in range(MUTATIONS):
            data, start = mutated(random.Random(seed)), time.thread_time()
            accepted += isinstance(parse(data), manifest.Manifest)
            assert time.thread_time() - start < 2, seed
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert 0 < accepted < MUTATIONS / 4
