"""Steps are counted from real optimizers, which must not notice."""

import json

import pytest

SETUP = """
        weight = torch.ones(4, requires_grad=True)
        weight.grad = torch.ones(4)
        class Clipped(torch.optim.SGD):
            def step(self):
                super().step()
        class Lookahead(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__([weight], {})
                self.inner = inner
            def step(self):
                self.inner.step()
        def closure():
            return weight.square().sum()
        sgd, adam = torch.optim.SGD([weight]), torch.optim.Adam([weight])
        clipped, lookahead, lbfgs = Clipped([weight]), Lookahead(adam), torch.optim.LBFGS([weight])
        scheduler = torch.optim.lr_scheduler.StepLR(adam, 2)
"""


@pytest.mark.parametrize(
    "step",
    [
        "sgd.step()",
        "sgd.step(); adam.step()",
        "adam.step(); scheduler.step()",
        "clipped.step()",
        "lookahead.step()",
        "lbfgs.step(closure)",
        "sgd.step(); sgd.step(); stormlog.step()",
    ],
)
def test_one_turn_of_the_loop_is_one_step(torch_job, step):
    job = torch_job(f"""{SETUP}
        with record():
            for _ in range(7):
                {step}
    """)
    assert job.report.steps == 7


def test_steps_outside_a_recording_are_not_counted_and_a_second_one_starts_afresh(torch_job):
    job = torch_job(f"""{SETUP}
        with stormlog.record("first") as first:
            sgd.step(); sgd.step()
        sgd.step()
        with record():
            sgd.step(); sgd.step(); sgd.step()
        print(stormlog.analyze(first).steps)
    """)
    assert (job.output, job.report.steps) == ("2\n", 3)


def test_an_optimizer_is_pickled_copied_and_freed_as_without_us(torch_job):
    job = torch_job("""
        import copy, gc, pickle, weakref
        def train():
            optimizer = torch.optim.SGD([torch.ones(4)], lr=0.1)
            optimizer.step()
            copy.deepcopy(optimizer).step()
            pickle.loads(pickle.dumps(optimizer)).step()
            contents = sorted(vars(optimizer)), repr(pickle.loads(pickle.dumps(optimizer)))
            return contents, weakref.ref(optimizer)
        gc.disable()
        bare, _ = train()
        with record():
            recorded, reference = train()
            print(recorded == bare, reference())
    """)
    assert job.output == "True None\n"
    assert job.report.steps


def test_a_recording_that_ends_in_the_middle_of_a_step_does_not_break_it(torch_job):
    job = torch_job("""
        from torch.optim.optimizer import register_optimizer_step_post_hook
        optimizer = torch.optim.SGD([torch.ones(4)])
        recording = record()
        register_optimizer_step_post_hook(lambda *_: recording.__exit__(None, None, None))
        recording.__enter__()
        register_optimizer_step_post_hook(lambda *_: print("the last hook ran"))
        optimizer.step()
    """)
    assert job.output == "the last hook ran\n"


def test_a_tensor_subclass_sees_no_call_of_ours(torch_job):
    job = torch_job("""
        class Watchful(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                calls.append(function)
                return super().__torch_function__(function, types, args, kwargs)
        calls = []
        optimizer = torch.optim.SGD([torch.ones(4).as_subclass(Watchful)])
        calls.clear()
        optimizer.step()
        bare = len(calls)
        with record():
            optimizer.step()
        print(len(calls) - 2 * bare)
    """)
    assert (job.output, job.report.steps) == ("0\n", 1)


COMPILED = """
    import json, torch
    from torch._dynamo.utils import counters

    graphs = []
    def backend(graph, inputs):
        graphs.append([str(node.target).partition(" at ")[0] for node in graph.graph.nodes])
        return graph.forward

    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            weight.sub_(weight.grad, alpha=0.1)

    weight = torch.ones(4, requires_grad=True)
    sgd, plain = torch.optim.SGD([weight], lr=0.1), Plain([weight], {})
    whole_graph = torch.compile(lambda: plain.step(), backend=backend, fullgraph=True)
    compiled_step = torch.compile(sgd.step, backend=backend)

    @torch.compile(backend=backend)
    def train():
        weight.square().sum().backward()
        sgd.step()

    for _ in range(5):
        train()
        whole_graph()
    for _ in range(4):
        compiled_step()
    compiled = dict(frames=counters["frames"], breaks=sorted(counters["graph_break"].values()))
    print(json.dumps(dict(compiled, graphs=graphs, weight=weight.tolist())), flush=True)
"""


def test_compiled_steps_are_counted_with_the_same_graphs_breaks_and_results(torch_job):
    job = torch_job(f"""
        import logging, textwrap
        logging.disable(logging.WARNING)
        source = compile(textwrap.dedent({COMPILED!r}), "compiled.py", "exec")
        if not os.fork():
            exec(source, {{"__name__": "compiled"}})
            os._exit(0)
        os.wait()
        with record():
            exec(source, {{"__name__": "compiled"}})
    """)
    bare, recorded = map(json.loads, job.output.splitlines())
    assert len(bare["graphs"]) >= 3
    assert recorded == bare
    assert job.report.steps == 9
    assert {finding.severity for finding in job.report.findings} <= {"info", "low"}


def test_the_end_of_a_recording_compiles_nothing_again(torch_job):
    job = torch_job("""
        import logging
        logging.disable(logging.WARNING)
        class Plain(torch.optim.Optimizer):
            def step(self):
                weight.add_(1)
        weight, graphs = torch.zeros(()), []
        plain = Plain([weight], {})
        backend = lambda graph, inputs: graphs.append(graph) or graph.forward
        step = torch.compile(lambda: plain.step(), backend=backend, fullgraph=True)
        with record():
            step()
        step()
        with stormlog.record("second"):
            step()
        print(len(graphs), int(weight))
    """)
    assert job.output == "1 3\n"
