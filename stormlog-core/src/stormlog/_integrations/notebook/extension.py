"""`%stormlog` and `%%stormlog`, and the word after an out-of-memory error."""

import argparse
import ast
import asyncio
import re
import shlex
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from stormlog._analysis.oom.verdict import oom_title
from stormlog._analysis.report import analyze
from stormlog._analysis.status import figures_in
from stormlog._base.errors import StormlogError, describe
from stormlog._base.lazy import loaded
from stormlog._base.text import printable
from stormlog._capture.errors import Errors, chain_of
from stormlog._capture.escalation.leftovers import release
from stormlog._capture.inspection import inspect
from stormlog._integrations.notebook.display import CellReport, changes
from stormlog._integrations.notebook.recording import CellRecording, levels
from stormlog._plugins.discovery import discover
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, check_interval

_CELL_MAGIC = re.compile(r"\s*%%stormlog(?:[ \t]+(.*))?\r?\n")
_USAGE = (
    "Use %stormlog [HOLDER], %stormlog free, or %%stormlog [-o DIR] [--interval SECONDS] atop a"
    " cell."
)
# In a holder's name, `[#3]` is a position.
_COMMENT = re.compile(r"(?<!\[)#.*")

_extensions: dict[int, "_Extension"] = {}


def load(shell: Any) -> None:
    unload(shell)
    extension = _extensions[id(shell)] = _Extension(shell)
    shell.register_magic_function(extension.magic, "line_cell", "stormlog")
    shell.input_transformers_cleanup.append(extension.uncover)
    for event, listener in extension.listeners.items():
        shell.events.register(event, listener)


def unload(shell: Any) -> None:
    if extension := _extensions.pop(id(shell), None):
        for magics in shell.magics_manager.magics.values():
            magics.pop("stormlog", None)
        shell.input_transformers_cleanup.remove(extension.uncover)
        for event, listener in extension.listeners.items():
            shell.events.unregister(event, listener)
        extension.finish(None)


class _Options(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("-o", "--output")
        self.add_argument("--interval", type=float, default=DEFAULT_INTERVAL_S)

    def error(self, message: str) -> NoReturn:
        raise StormlogError(f"{message}. {_USAGE}")


def _options(line: str) -> argparse.Namespace:
    try:
        options = _Options().parse_args(shlex.split(line, comments=True))
    except ValueError as error:
        raise StormlogError(f"{error}. {_USAGE}") from None
    check_interval(options.interval)
    return options


def _line_of_magic(cell: str) -> str | None:
    """What follows `%%stormlog`. A wrong use is left for the real magic to refuse."""
    match = _CELL_MAGIC.match(cell)
    if not (match and cell[match.end() :].strip()):
        return None
    try:
        _options(line := match[1] or "")
    except StormlogError:
        return None
    return line


def _can_run(shell: Any, cell: str) -> bool:
    """A cell with a typo must not use up the folder that it names, or pass for the latest run."""
    try:
        # IPython parses it again, and gives the warnings then.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(shell.transform_cell(cell))
    except Exception:  # noqa: BLE001 - IPython meets the same error, and shows it
        return False
    return True


class _Extension:
    """A cell magic is handed text, and cannot await it or fail as the cell itself would.

    So `uncover` makes a comment of the magic's line, IPython runs the cell as any other, and the
    recording is started and ended around that.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.listeners = {"pre_run_cell": self._before, "post_run_cell": self._after}
        # The text of the cell that is running. It may run others.
        self._cell: str | None = None
        self._recording: CellRecording | None = None

    def uncover(self, lines: list[str]) -> list[str]:
        if self._cell is not None or _line_of_magic("".join(lines)) is None:
            return lines
        body = textwrap.dedent("".join(lines[1:]))
        # Another cell magic must come first. Otherwise each line keeps its number.
        cell = body.lstrip() if body.lstrip().startswith("%%") else f"# {lines[0]}{body}"
        return cell.splitlines(keepends=True)

    # At a terminal, the cell then goes on until an empty line, as that of any cell magic does.
    uncover.has_side_effects = True  # type: ignore[attr-defined]

    def _before(self, info: Any) -> None:
        if self._cell is None:
            line = _line_of_magic(info.raw_cell)
            # First, since `uncover` leaves a running cell's text alone.
            is_recorded = line is not None and _can_run(self._shell, info.raw_cell)
            self._cell = info.raw_cell
            if is_recorded:
                with _told("This cell is not recorded"):
                    self._start(self._shell.var_expand(line))

    def _after(self, result: Any) -> None:
        # There is no result if a cell was interrupted before it could make one.
        if result is not None and self._cell not in (None, result.info.raw_cell):
            return
        self._cell = None
        error = KeyboardInterrupt() if result is None else result.error_in_exec
        # Some syntax errors are found only after the statements above them have run.
        refusal = result and result.error_before_exec
        self.finish(error or refusal, is_shown=refusal is None)
        if error is not None:
            with _told("The error was not examined"):
                _tell_of_oom(error)

    def _start(self, line: str) -> None:
        options = _options(line)
        recording = CellRecording(options.output, interval_s=options.interval)
        recording.begin()
        self._recording = recording

    def finish(self, error: BaseException | None, *, is_shown: bool = True) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        # That is how an interrupt reaches a cell that awaits.
        error = KeyboardInterrupt() if isinstance(error, asyncio.CancelledError) else error
        with _told("This cell has no report"):
            recording.end(error)
            if is_shown:
                change = changes(recording.levels_before, recording.levels_after)
                self._show(CellReport(analyze(recording.path), recording.path, change))

    def magic(self, line: str, cell: str | None = None) -> object:
        """Say what holds memory, and which line made it.

        %stormlog
            What holds memory now.
        %stormlog HOLDER
            What is inside one holder, such as trainer.history.
        %stormlog free
            Let go of the cells' results (Out, _, __ and ___) and of the last error's traceback.
        %%stormlog [-o DIR] [--interval SECONDS]
            Record the cell, and report on it.
        """
        try:
            if cell is None:
                self._line_magic(_COMMENT.sub("", line).strip())
                return None
            if is_outermost := self._recording is None:
                self._start(line)
        except StormlogError as error:
            raise loaded("IPython.core.error", "UsageError")(str(error)) from None
        try:
            value = self._run(cell)
        except BaseException as error:
            if is_outermost:
                self.finish(error)
            raise
        if is_outermost:
            self.finish(None)
        return value

    def _line_magic(self, text: str) -> None:
        if not text:
            self._show(inspect())
        elif text == "free":
            before = levels()
            release(self._shell)
            print("Stormlog: released the cells' results and the last traceback.")
            print(*(f"  {change}" for change in changes(before, levels())), sep="\n")
        else:
            is_quoted = text[0] == text[-1] and text[0] in "'\""
            try:
                self._show(inspect(text[1:-1] if is_quoted else text))
            except StormlogError as error:
                raise StormlogError(f"{error}\n{_USAGE}") from None

    def _run(self, cell: str) -> object:
        """For when other code calls the magic, as `%%time` above it does."""
        shell = self._shell
        source = "\n" + shell.transform_cell(cell)
        file = shell.compile.cache(source, shell.displayhook.prompt_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, file))
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr)
        last = ast.Expression(tree.body.pop().value if has_value else ast.Constant(None))
        exec(shell.compile(tree, file, "exec"), shell.user_global_ns, shell.user_ns)
        code = shell.compile(ast.fix_missing_locations(last), file, "eval")
        value = eval(code, shell.user_global_ns, shell.user_ns)
        return None if source.rstrip().endswith(";") else value

    def _show(self, result: object) -> None:
        """Not as the cell's value, which would take the place of the user's `_`."""
        data, metadata = self._shell.display_formatter.format(result)
        self._shell.display_pub.publish(data, metadata)


@contextmanager
def _told(consequence: str) -> Iterator[None]:
    """IPython would show our traceback, and `%debug` would lose the user's."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the boundary between us and the user's cell
        reason = str(error) if isinstance(error, StormlogError) else describe(error)
        print(printable(f"Stormlog: {consequence}. {reason}"), file=sys.stderr)


def _tell_of_oom(error: BaseException) -> None:
    errors = Errors(discover(), lambda fault, plugin: None)
    found = (figures_in(errors.described(link)) for link in chain_of(error))
    if figures := next(filter(None, found), None):
        print(
            f"Stormlog: {printable(oom_title(figures))}.\n"
            "  The traceback keeps the failed calls' variables, so a retry has less room.\n"
            "  %stormlog shows what holds memory, and %stormlog free lets go of the traceback.",
            file=sys.stderr,
        )
