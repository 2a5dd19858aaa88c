"""torch.compile's recompilations, from a real job to the finding."""

import pytest

from stormlog.plugin import Compilation
from support import run_job

JOB = """
    import functools, torch
    compiled = functools.partial(torch.compile, backend="eager")
    x = torch.ones(2)

    @compiled(dynamic=False)
    def bucketed(x):
        return x * x
    for n in range(40):
        bucketed(torch.ones(8 << n % 4))

    @compiled
    def dynamic(x):
        return x - 1
    for n in range(2, 40):
        dynamic(torch.ones(n))

    @torch.compile(backend="aot_eager")
    def trained(x):
        return (x * x).sum()
    for n in range(3):
        trained(torch.ones(4, requires_grad=True)).backward()

    for n in range(20):
        def redefined(x):
            return x.sin()
        compiled(redefined)(x)

    torch._dynamo.config.cache_size_limit = 3

    @compiled(dynamic=False)
    def ragged(x):
        return x * 2
    for n in range(2, 9):
        ragged(torch.ones(n))

    @compiled
    def typed(x):
        return x + 1
    for dtype in (torch.float32, torch.float64, torch.int16, torch.int32, torch.int64):
        typed(x.to(dtype))

    @compiled
    def labelled(x, label):
        return x * len(label)
    for n in range(6):
        labelled(x, f"step {n}")

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
        def forward(self, x):
            self.calls += 1
            return x * self.calls
    counting = compiled(Counting())
    for n in range(6):
        counting(x)

    @compiled
    def mapped(x, function):
        return function(x)
    for n in range(6):
        mapped(x, eval("lambda x: x + 1"))

    def rebuilt(x):
        return x.tan()
    for n in range(6):
        torch.compile(rebuilt, backend=lambda graph, inputs: graph.forward)(x)

    @compiled(dynamic=False)
    def interrupted(x):
        torch._dynamo.graph_break()
        return x.cos()
    for n in range(2, 9):
        interrupted(torch.ones(n))

    linear = compiled(torch.nn.Linear(2, 2), dynamic=False)
    for n in range(2, 9):
        linear(torch.ones(n, 2))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("compile"), JOB)


def findings(run):
    return [finding for finding in run.report["findings"] if finding["kind"] == "recompilation"]


def events(run, subject):
    return [event for event in run.recording.events(Compilation) if event.subject == subject]


@pytest.mark.parametrize(
    ("subject", "call", "cause", "detail", "advice"),
    [
        ("ragged", "ragged(torch", "shape", "'x' size mismatch at index 0", "mark_dynamic"),
        ("typed", "typed(x.to", "dtype", "'x' dtype mismatch", "one dtype"),
        ("labelled", "labelled(x, f", "static_argument", "label == 'step", "compiler.disable"),
        ("forward", " counting(x)", "python_scalar", "self.calls == ", "as a tensor"),
        ("mapped", "mapped(x, eval", "new_function", "function.__code__ is another", "once"),
        ("rebuilt", "compile(rebuilt", "new_function", "the backend is another object", "once"),
    ],
)
def test_a_function_that_reaches_the_limit_is_named_with_its_line_and_what_differed(
    run, subject, call, cause, detail, advice
):
    (finding,) = [finding for finding in findings(run) if finding["subject"] == subject]
    assert finding["location"]["line"] == run.line_of(call)
    assert finding["cause"] == cause
    assert detail in finding["why"]
    assert advice in finding["advice"]
    assert finding["evidence"]["gave_up"]
    assert finding["evidence"]["compilations"] == 3
    assert 0 < finding["evidence"]["compile_time_s"] < run.report["duration_s"]


def test_buckets_dynamic_shapes_and_a_cached_redefinition_are_recorded_and_are_no_fault(run):
    counts = {"bucketed": 4, "dynamic": 2, "trained": 1, "trained (backward)": 1, "redefined": 1}
    assert {subject: len(events(run, subject)) for subject in counts} == counts
    assert not counts.keys() & {finding["subject"] for finding in findings(run)}


def test_code_after_a_graph_break_keeps_its_functions_name(run):
    assert "interrupted" in {finding["subject"] for finding in findings(run)}
    assert not any("resume" in event.subject for event in run.recording.events(Compilation))


def test_a_librarys_module_is_named_in_place_of_dynamos_wrapper(run):
    compiled = events(run, "Linear")
    assert [event.gave_up for event in compiled] == [False, False, False, True]
    assert {event.location.line for event in compiled} == {run.line_of("linear(torch.ones")}
    assert all(event.library for event in compiled)


def test_compiling_is_not_taken_for_a_leak_and_dynamos_warnings_never_mention_us(run):
    assert {finding["kind"] for finding in run.alarms} == {"recompilation"}
    own_output = run.process.stderr.rpartition("Stormlog:")[0]
    assert "hit config.recompile_limit" in own_output
    assert "/stormlog/" not in own_output.replace(str(run.script), "")


def test_a_new_function_each_time_never_reaches_the_limit_and_is_still_found(torch_job):
    job = torch_job("""
        with record():
            for n in range(16):
                scope = {}
                exec(compile("def generated(x): return x.cos()", __file__, "exec"), scope)
                torch.compile(scope["generated"], backend="eager")(torch.ones(2))
    """)
    compiled = job.recording.events(Compilation)
    assert [event.cause for event in compiled] == [None, *["new_function"] * 15]
    assert not any(event.gave_up for event in compiled)


def test_dynamos_own_reports_go_on_and_its_module_is_left_as_it_was(torch_job):
    job = torch_job("""
        utils = torch._dynamo.utils
        functions = lambda: {name: f for name, f in vars(utils).items() if callable(f)}
        logged = []
        utils.log_compilation_event = lambda metrics: logged.append(metrics.co_name)
        before = functions()
        def double(x):
            return x * 2
        with record():
            torch.compile(double, backend="eager")(torch.ones(2))
        print(logged, before.items() <= functions().items())
    """)
    assert job.output == "['double'] True\n"
    assert [event.subject for event in job.recording.events(Compilation)] == ["double"]


def test_compilations_are_seen_even_if_the_job_turns_dynamos_logging_off(torch_job):
    job = torch_job("""
        torch._dynamo.config.log_compilation_metrics = False
        with record():
            torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    """)
    assert [event.subject for event in job.recording.events(Compilation)] == ["<lambda>"]
