"""PyTorch's tensors, autograd graphs and compiled code under the escalation."""

import sys
import warnings

import pytest
import torch
import torch.utils.checkpoint
from censuses import Censuses, held

from support import MIB, run_job

ROW = MIB // 4


def roles_added_by(build):
    before = Censuses().take().roles.get("host", {})
    kept = build()
    after = Censuses().take().roles["host"]
    del kept
    return {
        role: size - before.get(role, 0) for role, size in after.items() if size != before.get(role)
    }


def test_views_aliases_and_numpys_view_count_once():
    whole = torch.ones(4, ROW)
    aliases = [whole[1], whole.T, whole.detach(), whole.numpy()[2], torch.from_numpy(whole.numpy())]
    del whole
    holder = held("aliases in test_views_aliases_and_numpys_view_count_once()")
    assert (holder.array_bytes, holder.arrays) == (4 * MIB, len(aliases))


def test_a_view_whose_data_has_changed_keeps_its_order():
    whole = torch.ones(4, ROW, requires_grad=True).sin()
    changed_view = whole[1]
    whole.mul_(2)
    last = whole.grad_fn._sequence_nr()
    del whole
    name = "changed_view in test_a_view_whose_data_has_changed_keeps_its_order()"
    assert held(name, way="asked").saved_bytes == pytest.approx(4 * MIB, abs=64)
    later = torch.ones(1, requires_grad=True).sin()
    assert [t.grad_fn._sequence_nr() for t in (later, changed_view)] == [last + 1, last + 2]


def test_each_role_gets_its_bytes():
    def mid_step():
        model = torch.nn.Linear(512, 512, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(torch.ones(1, 512)).sum().backward()
        optimizer.step()
        # Only autograd holds the input, and the output of tanh.
        loss = model(torch.ones(1024, 512)).tanh().sum()
        return optimizer, model.state_dict(), model, loss, torch.ones(3, ROW)

    assert roles_added_by(mid_step) == {
        "parameters": MIB,
        "gradients": MIB,
        "optimizer state": MIB,
        "activations": 4 * MIB + 4,
        "other": 3 * MIB,
    }


def test_a_running_total_is_charged_with_its_graphs():
    model, meter = torch.nn.Linear(ROW, 1), {"total": 0}

    def step():
        loss = model(torch.ones(1, ROW)).sum()
        meter["total"] += loss

    censuses = Censuses()
    holder = censuses.gains(step)[0].holder
    assert holder.name.startswith("meter['total'] in ")
    assert (holder.graphs, holder.saved_bytes) == (16, 16 * MIB)
    assert censuses.line(step) == 'meter["total"] += loss'


def test_a_kept_sum_of_losses_is_one_graph():
    weight, losses = torch.ones(ROW, requires_grad=True), []

    def step():
        losses.append(weight.exp().sum() + weight.sum() + weight.mean() + weight.max())

    assert Censuses().gains(step)[0].holder.graphs == len(losses) == 16


def test_the_state_that_carries_a_graph_is_named_and_not_its_neighbours():
    weight, live = torch.ones(ROW, requires_grad=True), {"state": torch.ones(ROW)}

    def step():
        live["mixed"] = live["state"] * weight
        live["state"] = live["mixed"].tanh()
        live["loss"] = live["state"].sum()

    assert Censuses().gains(step, censuses=6)[0].holder.name.startswith("live['state'] in ")


def test_a_modules_members_are_named_as_attributes():
    model = torch.nn.Sequential(torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2)}))
    model[0]["head"].seen = []
    gain = Censuses().gains(lambda: model[0]["head"].seen.append(torch.ones(ROW)))[0]
    assert gain.holder.name.startswith("model[0].head.seen in ")


def test_no_hook_subclass_or_checkpoint_runs_and_nothing_warns():
    calls = []

    class Nosy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            context.save_for_backward(torch.ones(ROW))
            return tensor * 2

    leaf = torch.ones(ROW, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda box: calls.append(box)):
        hooked = leaf.exp()
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(ROW)
    odd = [
        torch.ones(ROW).as_subclass(Nosy),
        Doubled.apply(leaf).sum(),
        torch.utils.checkpoint.checkpoint(
            lambda t: calls.append(t) or t.sin(), leaf, use_reentrant=False
        ).sum(),
        hooked.sum(),
        torch.ones(ROW, device="meta"),
        fake,
        torch.eye(4).to_sparse(),
        torch.nn.LazyLinear(4),
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    ]
    calls.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        name = "odd in test_no_hook_subclass_or_checkpoint_runs_and_nothing_warns()"
        holder = held(name, way="asked")
    assert calls == []
    # The checkpoint keeps the state of the random generator.
    assert (holder.items, holder.saved_bytes) == (len(odd), MIB + torch.get_rng_state().nbytes)
    assert holder.array_bytes == pytest.approx(MIB, abs=1024)


def test_what_cannot_be_read_of_a_graph_makes_its_size_a_lower_bound(monkeypatch):
    loss = torch.ones(ROW, requires_grad=True).exp().sum()
    name = "loss in test_what_cannot_be_read_of_a_graph_makes_its_size_a_lower_bound()"
    assert (held(name).saved_bytes, held(name).partial) == (2 * MIB, False)
    monkeypatch.setattr("stormlog.torch._inspector.opened", lambda torch, saved: None)
    assert (held(name).saved_bytes, held(name).partial) == (MIB, True)
    del loss


def test_tracing_leaves_compiled_code_compiled():
    counts = {"compiled": 0, "ran": 0}

    def backend(graph, inputs):
        counts["compiled"] += 1

        def run(*arguments):
            counts["ran"] += 1
            return graph(*arguments)

        return run

    @torch.compile(backend=backend)
    def encode(batch):
        doubled = batch * 2
        torch._dynamo.graph_break()
        return doubled.tanh()

    features, censuses = [], Censuses()

    def step():
        features.append(encode(torch.ones(ROW)))

    censuses.gains(step)
    assert censuses.line(step) == "features.append(encode(torch.ones(ROW)))"
    step()
    assert counts == {"compiled": 2, "ran": 2 * len(features)}


def test_censuses_without_rest_do_not_crash_training(tmp_path):
    """`zero_grad` and `backward` free tensors while other threads run."""
    source = f"""
        import sys, threading, time, torch
        sys.path.insert(0, {sys.modules["censuses"].__file__.rpartition("censuses")[0]!r})
        from censuses import Censuses

        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        done = False

        def train():
            while not done:
                total = 0
                for _ in range(3):
                    total += model(torch.ones(4, 64)).relu_().mean()
                total.backward()
                optimizer.step()
                optimizer.zero_grad()

        thread, censuses = threading.Thread(target=train), Censuses()
        thread.start()
        found, deadline_s = [], time.monotonic() + 90
        try:
            # Gradients exist for only a small part of a step, so it is chance when one is met.
            while len(found) < 30 or (not any(found) and time.monotonic() < deadline_s):
                found.append("gradients" in censuses.take().roles["host"])
        finally:
            done = True
        print(any(found))
    """
    assert run_job(tmp_path, source, "--disable", "escalation").process.stdout == "True\n"
