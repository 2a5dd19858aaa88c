import subprocess
import sys

from support import write_job


def test_the_scripts_lines_are_found_after_an_uncaught_error(tmp_path):
    source = """
        import atexit
        from stormlog._model.source import calls_to
        atexit.register(lambda: print([each.line for each in calls_to("Value" + "Error")]))
        raise ValueError()
    """
    job = subprocess.run([sys.executable, write_job(tmp_path, source)], capture_output=True)
    assert job.stdout.strip() == b"[4]"
