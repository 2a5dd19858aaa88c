"""`%stormlog HOLDER` looks into one of the notebook's variables."""


def test_the_magic_takes_a_holder_as_it_was_printed(notebook):
    notebook.run("runs = {(1, 2): [bytes(2**21)]}")
    assert "runs[#0]" in notebook.run("%stormlog runs  # what is in it?").text
    notebook.run("runs[1, 2].append(bytes(2**20))")
    assert "runs[#0][1]" in notebook.run("%stormlog runs[#0]").text
    assert "+1.0 MiB" in notebook.run('%stormlog "runs"').text
