import itertools

from tests.harness.sampling import cover


def test_a_sample_of_a_cross_has_every_value_and_follows_its_seed():
    cases = list(itertools.product("abcde", "xy", "123"))
    chosen = cover(cases, "seed")
    assert len(chosen) == 5
    assert ["".join(sorted(set(values))) for values in zip(*chosen, strict=True)] == ["abcde", "xy", "123"]
    assert chosen == cover(cases, "seed") != cover(cases, "another")
