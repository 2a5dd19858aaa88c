"""A notebook's own holders are named, and the remedy frees them."""

import pytest

REMEDY = "that no variable of yours refers to. To let go of it, run %stormlog free."


def holders(notebook):
    found = "[h.name for h in stormlog.inspect().devices[-1].holders if h.bytes >= 2**25]"
    return sorted(notebook.ask(found))


def test_a_result_is_named_by_its_cell(notebook):
    first, second = notebook.run("Model()"), notebook.run("[Model()]")
    assert holders(notebook) == sorted([f"Out[{first.number}].weights", f"Out[{second.number}]"])
    cell = notebook.run("%stormlog")
    assert f"(Out, _, __ and ___) keep 80.0 MiB on host {REMEDY}" in cell.text
    assert (cell.value, notebook.ask("len(_)")) == (None, 1)
    notebook.run("%stormlog free")
    assert notebook.ask("len(alive)") == 0


def test_what_a_variable_holds_too_is_not_blamed_on_the_notebook(notebook):
    notebook.run("runs = {'best': {'parts': [Model()]}}\nruns['best']['parts'][0]")
    assert holders(notebook) == ["runs"]
    assert "%stormlog free" not in notebook.run("%stormlog").text
    notebook.run("%stormlog free")
    assert notebook.ask("runs['best']['parts'][0].weights.size") == 40 * 2**20


@pytest.mark.parametrize("attempt", ["Out.clear()", "Out.clear(); del _, _{}"])
def test_copies_that_outlast_out_are_found_and_freed(notebook, attempt):
    notebook.run(attempt.format(notebook.run("Model()").number))
    (name,) = holders(notebook)
    assert name.endswith(".weights (a cell's result)")
    assert REMEDY in notebook.run("%stormlog").text
    notebook.run("%stormlog free")
    assert notebook.ask("len(alive)") == 0


@pytest.mark.parametrize("name", ["_", "__", "_7000"])
def test_an_underscore_that_the_user_bound_is_a_variable(notebook, name):
    notebook.run(f"{name} = Model()")
    notebook.run("%stormlog free")
    assert holders(notebook) == [f"{name}.weights"]


def test_the_underscores_work_on_afterwards(notebook):
    for source in ("1", "%stormlog free", "2", "3"):
        notebook.run(source)
    assert notebook.ask("(_, __, ___, list(Out.values()))") == (3, 2, "", [2, 3])


def test_the_traceback_of_an_oom_is_named_and_freed(notebook):
    warned = notebook.run("train()", status="error").warned
    assert warned.startswith("Stormlog: Out of memory on host")
    assert "%stormlog free" in warned
    notebook.run("gc.collect();")
    assert holders(notebook) == ["model.weights in train(), through sys.last_value"]
    assert f"traceback keeps 40.0 MiB on host {REMEDY}" in notebook.run("%stormlog").text
    printed = notebook.run("%stormlog free").printed
    assert notebook.ask("len(alive)") == 0
    before, now = (float(part.split()[-3]) for part in printed.rpartition("host:")[2].split(","))
    assert before - now >= 39


def test_ipythons_own_copy_of_the_traceback_is_named_and_freed(notebook):
    notebook.run("train()", status="error")
    notebook.run("sys.last_value = sys.last_traceback = sys.last_exc = None; gc.collect();")
    assert holders(notebook) == ["model.weights in train(), through get_ipython().InteractiveTB.tb"]
    notebook.run("%stormlog free")
    assert notebook.ask("len(alive)") == 0


def test_an_oom_behind_another_error_deep_in_the_calls(notebook):
    source = """
        def deep(levels):
            return deep(levels - 1) if levels else train()

        async def job():
            try:
                deep(20)
            except MemoryError as error:
                raise RuntimeError("the trial failed") from error

        await job()
        """
    assert "Out of memory" in notebook.run(source, status="error").warned
    assert holders(notebook) == ["model.weights in train(), through sys.last_value"]
    notebook.run("%stormlog free")
    assert notebook.ask("len(alive)") == 0


def test_a_gpus_error_is_told_and_no_other(notebook):
    source = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total"
    source += " capacity of 79.15 GiB of which 1.00 GiB is free.')"
    assert "on cuda:1: a request for 2.0 GiB failed" in notebook.run(source, status="error").warned
    assert notebook.run("raise ValueError('bad memory format')", status="error").warned == ""


def test_a_generator_that_caught_the_error_runs_on(notebook):
    source = """
        def worker():
            try:
                train()
            except MemoryError as error:
                yield error
            yield "still running"

        jobs = worker()
        raise next(jobs)
        """
    notebook.run(source, status="error")
    notebook.run("%stormlog free")
    assert notebook.ask("next(jobs)") == "still running"
