import sys
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import pipeline_parallel as pp
from parallel_core.pipeline_parallel.schedules.named import BUILDERS, FIXED_CHUNKS, SPLIT, forward_only
from parallel_core.pipeline_parallel.schedules.program import Plan, Step
from parallel_core.pipeline_parallel.schedules.verification import replay_programs

NAMES = list(BUILDERS)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 64), st.booleans(), st.booleans())
@example(16, 4, 64, True, False)
@example(16, 2, 15, False, True)
@example(5, 3, 14, False, False)
def test_every_schedule_is_complete_and_free_of_deadlock(name, ranks, chunks, count, batched, headers):
    chunks = FIXED_CHUNKS.get(name, chunks)
    schedule = pp.build_schedule(name, ranks=ranks, microbatches=count, chunks=chunks)
    assert (schedule.ranks, schedule.microbatches, len(schedule.placement)) == (ranks, count, ranks * chunks)
    assert schedule.stage_ids(ranks - 1) == pp.stage_ids(name, ranks=ranks, rank=ranks - 1, chunks=chunks)
    pp.verify(schedule, batched=batched, headers=headers)
    if name in ("interleaved", "v_half") and count < 32:
        pp.verify(forward_only(schedule.placement, count), batched=batched, headers=headers)


@settings(max_examples=150)
@given(st.randoms(use_true_random=False), st.booleans(), st.booleans())
def test_any_order_that_respects_the_dependencies_gets_safe_communication(random, batched, headers):
    ranks = random.randint(2, 4)
    placement = [*range(ranks), *(random.randrange(ranks) for _ in range(random.randint(0, 4)))]
    random.shuffle(placement)
    stages, rows, chains = range(len(placement)), [[] for _ in range(ranks)], []
    for index in range(random.randint(1, 5)):
        chains.append([pp.Action(s, "F", index) for s in stages])
        chains[-1] += [pp.Action(s, random.choice("BI"), index) for s in reversed(stages)]
    while chains := [chain for chain in chains if chain]:
        action = random.choice(chains).pop(0)
        rows[placement[action.stage]].append(action)
        chains += [[action._replace(kind="W")]] if action.kind == "I" else []
    pp.verify(pp.Schedule(rows), batched=batched, headers=headers)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0F0 0B0", "1F0"], "Microbatch 0 has F on stage 1"),
        (["0F0 0I0", "1F0 1B0"], "has F, I on stage 0"),
        (["0F0 0B0 0W0"], "has F, B, W on stage 0"),
        (["0F0 0B0 0F2 0B2"], "Microbatch 1 has no action"),
        (["0F0 0F0 0B0"], "runs 0F0 2 times"),
        (["0F0", "0B0"], "Stage 0 runs on ranks 0 and 1"),
        (["0F0 0B0", "999999999F0"], "No rank runs stage 1"),
        (["0F999999999"], "Microbatch 0 has no action"),
        (["0F0 0B0", ""], "at least one action on every rank"),
        (["0F0 0X0"], "'0X0' is no action"),
        ([[pp.Action(0, "F", -1)]], "is no Action"),
        (["0B0 0F0"], "rank 0 is at 0B0, which needs 0F0 of rank 0"),
        (["0F0 0W0 0I0"], "rank 0 is at 0W0, which needs 0I0"),
        (
            ["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"],
            "rank 0 is at 0B0, which needs 1B0 of rank 1\n  rank 1 is at 1F1, which needs 0F1 of rank 0",
        ),
    ],
)
def test_broken_schedules_are_rejected(rows, message):
    with pytest.raises(pc.ConfigError, match=message):
        pp.verify(pp.Schedule(rows))


def test_receives_are_posted_early_and_sends_are_waited_for_late():
    plan = Plan(pp.build_schedule("gpipe", ranks=2, microbatches=4))

    def words(rank):
        program = plan.program(rank, batched=False, headers=False)
        return " ".join(
            f"{s.kind}{s.messages[0].microbatch}" if isinstance(s, Step) else str(s) for s in program
        )

    assert words(0).startswith("0F0 post0 0F1 post1 0F2 post2 wait0 0F3 ")
    assert words(1).startswith("post0 post1 wait0 1F0 post2 wait1 1F1 ")


@pytest.mark.parametrize("rank", [1, 2])
def test_a_middle_rank_receives_the_next_input_while_it_computes(rank):
    program = Plan(pp.build_schedule("gpipe", ranks=4, microbatches=4)).program(
        rank, batched=False, headers=False
    )
    before = program[: program.index(pp.Action(rank, "F", 1))]
    posts = [step.messages[0] for step in before if step.kind == "post"]
    assert [message.microbatch for message in posts if message.target == rank] == [0, 1, 2]


def test_broken_communication_is_rejected():
    plan = Plan(pp.build_schedule("1f1b", ranks=2, microbatches=4))

    def swapped(first, second):
        programs = [plan.program(rank, batched=False, headers=False) for rank in range(2)]
        program = programs[0]
        posts = [at for at, step in enumerate(program) if isinstance(step, Step) and step.kind == "post"]
        program.insert(posts[first], program.pop(posts[second]))
        return programs

    with pytest.raises(
        pc.CommError, match=r"microbatch 1 where rank . posts .* microbatch 0|microbatch 0 where"
    ):
        replay_programs(swapped(0, 1), batched=False)
    with pytest.raises(pc.CommError, match=r"deadlock under NCCL's rules:\n  rank 0 is in recv.*\n  rank 1"):
        replay_programs(swapped(0, 2), batched=False)


@pytest.mark.parametrize(
    ("name", "idle", "peak"),
    [
        ("gpipe", 21, 32),
        ("1f1b", 21, 8),
        ("interleaved", 10.5, 11.5),
        ("zero_bubble", 7, 8),
        ("zero_bubble_v", 3.5, 8),
        ("v_half", 9.5, 5),
        ("dual_pipe_v", 7, 8.5),
    ],
)
def test_the_published_figures(name, idle, peak):
    run = pp.simulate(pp.build_schedule(name, ranks=8, microbatches=32))
    assert (run.makespan - 3 * 32, run.idle, run.peak_activations) == (idle, idle, peak)
    assert run.bubble == idle / (96 + idle)


@given(st.integers(2, 9), st.integers(2, 4), st.integers(2, 6), st.integers(2, 6), st.integers(1, 2))
def test_idle_time_follows_the_formulas(p, v, f, i, w):
    def idle(name, chunks=None):
        schedule = pp.build_schedule(name, ranks=p, microbatches=3 * p, chunks=chunks)
        return pp.simulate(schedule, forward=f, input_grad=i, weight_grad=w).idle

    assert idle("gpipe") == idle("1f1b") == (p - 1) * (f + i + w)
    assert idle("interleaved", v) == pytest.approx((p - 1) * (f + i + w) / v)
    assert idle("zero_bubble") == (p - 1) * (f + i - w)


@given(st.integers(1, 16), st.integers(1, 40))
def test_the_vs_keep_to_their_memory_at_any_size(ranks, count):
    def peak(name):
        return pp.simulate(pp.build_schedule(name, ranks=ranks, microbatches=count)).peak_activations

    assert peak("zero_bubble_v") <= ranks
    assert peak("v_half") <= (ranks + 1) // 2 + 1


def test_the_simulator_counts_what_waits():
    schedule = pp.Schedule(["0F0 0F1 0B0 0B1", "1F0 1I0 1F1 1I1 1W0 1W1"])
    assert pp.simulate(schedule, kept=0.25).peaks == (0.5, 2)
    assert pp.simulate(schedule, kept=[1, 0.25], waiting=[9, 0.125]).peaks == (2, 0.375)


@pytest.mark.parametrize(
    ("name", "kept", "idle", "peak"),
    [
        ("zero_bubble", 1 / 16, 20, 2),
        ("zero_bubble_v", 1 / 16, 13, 2),
        ("v_half", 1 / 16, 13.5, 1.7),
        ("dual_pipe_v", 1 / 16, 14.5, 2),
        ("dual_pipe_v", 2 / 3, 7, 5.7),
        ("zero_bubble", 2 / 3, 10, 5.7),
        ("zero_bubble_v", 2 / 3, 4.5, 5.5),
        ("v_half", 2 / 3, 9.5, 3.8),
    ],
)
def test_the_published_figures_under_recompute(name, kept, idle, peak):
    schedule = pp.build_schedule(name, ranks=8, microbatches=32, kept=kept)
    run = pp.simulate(schedule, input_grad=2 if kept < 0.5 else 1, kept=kept)
    assert (run.idle, round(run.peak_activations, 1)) == (idle, peak)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(SPLIT), st.integers(1, 5), st.integers(1, 12), st.randoms())
def test_bounding_what_waits_never_raises_the_peak_and_cannot_deadlock(name, ranks, count, random):
    plain = pp.build_schedule(name, ranks=ranks, microbatches=count)
    held = {
        key: [random.choice([0, 1 / 16, 2 / 3, 1]) for _ in plain.placement] for key in ("kept", "waiting")
    }
    bounded = pp.build_schedule(name, ranks=ranks, microbatches=count, **held)
    pp.verify(bounded)
    assert pp.simulate(bounded, **held).peak_activations <= pp.simulate(plain, **held).peak_activations


def test_the_search_trades_waiting_gradients_for_time():
    costs = {"input_grad": 2, "kept": 1 / 16}
    found = [pp.search_schedule(ranks=4, microbatches=8, max_activations=cap, **costs) for cap in (1, 2)]
    tight, roomy = (pp.simulate(schedule, **costs) for schedule in found)
    assert tight.peak_activations <= 1 < roomy.peak_activations <= 2
    assert roomy.idle < tight.idle < 12  # That of 1F1B.


def test_transfers_and_costs_by_rank():
    run = pp.simulate(pp.Schedule("0F0 0B0\n1F0 1I0 1W0"), forward=[1, 2], input_grad=[4, 8], transfer=16)
    assert [(start, end) for _, start, end in run.timeline[1]] == [(17, 19), (19, 27), (27, 28)]
    assert run.makespan == 27 + 16 + 5


def best_named(ranks, count, cap, **costs):
    runs = [pp.simulate(pp.build_schedule(name, ranks=ranks, microbatches=count), **costs) for name in NAMES]
    return min([run.makespan for run in runs if run.peak_activations <= cap], default=float("inf"))


@pytest.mark.parametrize("cap", [6, 7])
def test_the_search_uses_memory_that_no_named_schedule_can(cap):
    found = pp.search_schedule(ranks=8, microbatches=32, max_activations=cap)
    pp.verify(found)
    assert pp.simulate(found).peak_activations <= cap
    assert pp.simulate(found).makespan < best_named(8, 32, cap)


# Costs in 64ths add up exactly in any order, so equal schedules tie.
@given(
    st.integers(1, 5), st.integers(1, 12), st.floats(1, 10), *[st.integers(0, 192).map(lambda n: n / 64)] * 4
)
@example(5, 7, 1, 1, 1, 1, 0)
def test_the_search_is_never_worse_than_a_named_schedule(ranks, count, cap, f, i, w, transfer):
    costs = {"forward": f, "input_grad": i, "weight_grad": w, "transfer": transfer}
    found = pp.search_schedule(ranks=ranks, microbatches=count, max_activations=cap, **costs)
    run = pp.simulate(found, **costs)
    assert found.microbatches == count
    assert run.peak_activations <= cap
    assert run.makespan <= best_named(ranks, count, cap, **costs)


@pytest.mark.parametrize("name", ["interleaved", "v_half"])
def test_building_and_verifying_take_linear_work(name):
    def lines(ranks, count):
        total = 0

        def tracer(frame, event, arg):
            nonlocal total
            total += 1
            return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            pp.verify(pp.build_schedule(name, ranks=ranks, microbatches=count))
        finally:
            sys.settrace(before)
        return total

    assert lines(16, 48) < 1.25 * 4 * lines(8, 24)


def test_text_and_pictures():
    schedule = pp.build_schedule("zero_bubble_v", ranks=3, microbatches=4)
    assert pp.Schedule(str(schedule)) == schedule
    picture = ElementTree.fromstring(schedule._repr_svg_())
    titles = [title.text for title in picture.iter("{http://www.w3.org/2000/svg}title")]
    assert titles == str(schedule).split()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pp.build_schedule("zb", ranks=2, microbatches=2), "Use one of 'gpipe'"),
        (lambda: pp.build_schedule("1f1b", ranks=2, microbatches=2, chunks=2), "use interleaved"),
        (lambda: pp.build_schedule("v_half", ranks=2, microbatches=0), "microbatches must be a positive"),
        (lambda: pp.stage_ids("gpipe", ranks=2, rank=2), "from 0 to 1"),
        (lambda: pp.simulate("gpipe"), "needs a Schedule"),
        (lambda: pp.simulate(pp.Schedule("0F0"), forward=float("nan")), "forward must be a finite time"),
        (lambda: pp.search_schedule(ranks=2, microbatches=2, max_activations=0.5), "alone needs 1"),
        (
            lambda: pp.search_schedule(ranks=2, microbatches=2, max_activations=2, transfer=-1),
            "transfer must",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(pc.ConfigError, match=message):
        call()


def test_the_pictures_in_the_docs_are_current():
    from benchmarks.pipeline_pictures import pictures

    for path, text in pictures().items():
        assert path.read_text() == text, "Run python -m benchmarks.pipeline_pictures."
