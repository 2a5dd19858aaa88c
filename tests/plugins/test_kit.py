"""What `stormlog.plugin` and `stormlog.trainers` give the author of a plugin or a callback."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import pytest

import stormlog
from stormlog import trainers
from stormlog.plugin import FrameworkCollector, Series, hookimpl, patched, patched_for_thread
from stormlog.testing import registered

LEVEL = Series("level")


@pytest.fixture
def acme(monkeypatch):
    module = ModuleType("acme")
    module.level, module.run = 7, print
    monkeypatch.setitem(sys.modules, "acme", module)
    return module


class Acme(FrameworkCollector):
    module_name, measures = "acme", "Acme's memory"

    def attach(self, acme):
        self.patch(acme, "run", repr)

    def read(self, acme):
        return {LEVEL: acme.level}

    def is_started(self, acme):
        return acme.level > 0


@contextmanager
def recorded(path, *collectors):
    class Plugin:
        @hookimpl
        def stormlog_collectors(self):
            return collectors

    with registered(Plugin()), stormlog.record(path):
        yield


def notes(path, word):
    return [note for note in stormlog.analyze(path).notes if word in note]


def test_a_framework_is_read_and_is_patched_only_while_it_is_recorded(tmp_path, acme):
    with recorded(tmp_path, Acme()):
        assert acme.run is repr
    assert acme.run is print
    assert stormlog.load(tmp_path).timeline("level").last == 7


@pytest.mark.parametrize("name", ["level", "run"])
def test_a_name_that_has_gone_is_a_note_and_no_failure(tmp_path, acme, name):
    delattr(acme, name)
    with recorded(tmp_path, Acme()):
        assert not hasattr(acme, name)
    (note,) = notes(tmp_path, "AttributeError")
    assert note.startswith("Not measured: Acme's memory")


def test_a_module_that_has_been_renamed_is_not_waited_for_in_silence(tmp_path):
    class Letters(FrameworkCollector):
        module_name, measures = "email.mime.gone", "letters"

    class Sounds(FrameworkCollector):
        module_name, measures = "email.mime.audio", "sounds"

    with recorded(tmp_path, Letters(), Sounds()):
        import email  # noqa: F401

    assert notes(tmp_path, "email") == [
        "Not measured: letters (this version is not as Stormlog expects: there is no module"
        " email.mime.gone)."
    ]


@pytest.mark.parametrize(("level", "readings"), [(0, {LEVEL: 0}), (7, {})])
def test_a_fork_reads_only_a_framework_that_had_not_started(tmp_path, acme, level, readings):
    acme.level = level
    with recorded(tmp_path, collector := Acme()):
        collector.forked()
        assert collector.sample() == readings


def test_an_inherited_attribute_is_inherited_again_and_the_jobs_own_patch_stays():
    class Base:
        run = stop = print

    class Derived(Base):
        pass

    with patched(Derived, "run", repr), patched(Base, "stop", repr):
        assert Derived.run is repr
        Base.stop = ascii
    assert "run" not in vars(Derived)
    assert Base.stop is ascii


def test_a_patch_for_a_thread_spares_the_others_and_whoever_keeps_it():
    library = SimpleNamespace(convert=int)
    with patched_for_thread(library, "convert", str) as original, ThreadPoolExecutor(1) as pool:
        kept = library.convert
        assert (original, kept(1), pool.submit(kept, 1).result()) == (int, "1", 1)
    assert (library.convert, kept(1)) == (int, 1)


def test_a_callback_for_another_trainer_marks_its_steps_and_phases(tmp_path, capfd):
    @trainers.guard_hooks
    class Callback:
        def on_batch(self, logs):
            trainers.enter("train", "fit")
            trainers.count_step()
            logs.update(trainers.figures())

    def fit(callback, batches):
        for logs in batches:
            callback.on_batch(logs)
        trainers.leave()

    with stormlog.record(tmp_path):
        fit(Callback(), [logs := {}, None, None])
    report = stormlog.analyze(tmp_path)
    assert (report.steps, [phase.path for phase in report.phases]) == (3, [("train",)])
    assert logs and set(logs) <= set(trainers.FIGURES)
    assert capfd.readouterr().err.count("Callback.on_batch failed") == 1


def test_a_patch_through_a_setter_is_undone():
    class Settings:
        level = property(lambda self: self._level, lambda self, new: setattr(self, "_level", new))

    settings = Settings()
    settings.level = 1
    with patched(settings, "level", 2):
        assert settings.level == 2
    assert settings.level == 1


def test_a_replacement_that_was_kept_does_not_act_during_another_patch():
    one, other = SimpleNamespace(convert=int), SimpleNamespace(convert=int)
    with patched_for_thread(one, "convert", str):
        kept = one.convert
    with patched_for_thread(other, "convert", float):
        assert kept("1") == 1


def test_a_guarded_callback_gives_its_result():
    @trainers.guard_hooks
    class Callback:
        def state_dict(self):
            return {"step": 3}

    assert Callback().state_dict() == {"step": 3}


def test_a_lazy_import_may_be_relative(tmp_path, monkeypatch):
    (package := tmp_path / "lazy_acme").mkdir()
    (package / "json.py").write_text("loads = 'ours'")
    (package / "__init__.py").write_text(
        "from stormlog.plugin import lazy_imports\nTYPE_CHECKING = False\n"
        "if TYPE_CHECKING:\n    from .json import loads\n"
        "__all__ = ['loads']\n__getattr__, __dir__ = lazy_imports(globals())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert __import__("lazy_acme").loads == "ours"
