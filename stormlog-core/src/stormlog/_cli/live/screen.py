"""The full-screen view. Only the lines that can be seen are drawn."""

import threading
from collections.abc import Callable
from itertools import islice
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.events import Resize
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from stormlog._analysis.live.follow import Follower, View
from stormlog._base.text import duration
from stormlog._cli.live.tables import LiveTable, findings, heading, tables
from stormlog._reports.terminal import console, text, wrapped

_TABLES = ("devices", "ranks", "processes")
# Findings that are fresher than this need no date.
_FRESH_S = 10.0
# The heading and the keys.
_FIXED_LINES = 3


class _Pane(ScrollView, can_focus=True):
    """A fixed first line, and others that scroll under it."""

    _line: Callable[[int, int], Text]

    def show(self, count: int, line: Callable[[int, int], Text]) -> None:
        """`line` is given a line's number and the width."""
        self._line = line
        if self.virtual_size.height != count:
            self.virtual_size = Size(0, count)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        width, style = self.scrollable_content_region.width, self.rich_style
        number = y and y + self.scroll_offset.y
        if number >= self.virtual_size.height:
            return Strip.blank(width, style)
        line = self._line(number, width)
        style += Style.parse(str(line.style) or "none")
        if self.can_focus and not number:
            style += Style(bold=True, reverse=self.has_focus, underline=not self.has_focus)
        return Strip(line.render(self.app.console)).adjust_cell_length(width).apply_style(style)


class _Update(Message):
    def __init__(self, news: View | Exception) -> None:
        super().__init__()
        self.news = news


class Top(App[Exception]):
    """It returns the error that stopped the following, if one did."""

    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#findings"
    BINDINGS: ClassVar[list[BindingType]] = [("q,escape,ctrl+c", "quit", "Quit")]
    CSS = """
    Screen { overflow: hidden; }
    _Pane {
        overflow: hidden auto;
        scrollbar-size-vertical: 1;
        scrollbar-color: ansi_bright_black;
        scrollbar-background: ansi_default;
    }
    _Pane.ascii { scrollbar-size-vertical: 0; }
    #heading { height: 2; }
    #findings { height: 1fr; }
    #keys { height: 1; }
    """

    def __init__(self, follower: Follower, refresh_s: float) -> None:
        # The terminal's own colours suit both light and dark ones.
        super().__init__(ansi_color=True)
        self._follower, self._refresh_s = follower, refresh_s
        self._view = follower.first
        self._findings_of: object = None
        self._ascii_only = console().options.ascii_only

    def compose(self) -> ComposeResult:
        for name in ("heading", *_TABLES, "findings", "keys"):
            pane = _Pane(id=name, classes="ascii" * self._ascii_only)
            pane.can_focus = name not in ("heading", "keys")
            yield pane

    def on_mount(self) -> None:
        keys = text(f"q quit   tab next   arrows scroll   {self._view.path}", "dim")
        self._pane("keys").show(1, lambda number, width: keys)
        self._draw(self.size)
        # A daemon, so that quitting does not wait for a long analysis.
        threading.Thread(target=self._follow, daemon=True).start()

    def on_unmount(self) -> None:
        self._follower.stop()

    def on_resize(self, event: Resize) -> None:
        if self.query(_Pane):
            self._draw(event.size)

    def _follow(self) -> None:
        try:
            for view in self._follower.views(self._refresh_s):
                self.post_message(_Update(view))
        except Exception as error:  # noqa: BLE001 - `show` raises it, with the terminal restored
            self.post_message(_Update(error))

    def on__update(self, update: _Update) -> None:
        if isinstance(update.news, Exception):
            self.exit(update.news)
        else:
            self._view = update.news
            self._draw(self.size)

    def _pane(self, name: str) -> _Pane:
        return self.query_one(f"#{name}", _Pane)

    def _draw(self, screen: Size) -> None:
        view, width = self._view, screen.width
        top = [next(wrapped([block], self.console, 1000)) for block in heading(view)]
        self._pane("heading").show(len(top), lambda number, width: top[number])
        for name, table in tables(view).items():
            self._draw_table(self._pane(name), table)

        # Tables are slow to lay out, and findings change only with an analysis.
        shown = view.report.findings, view.report.notes, view.is_live, width
        if shown != self._findings_of:
            self._findings_of = shown
            self._findings = list(wrapped(findings(view), self.console, width - 1))
        lines, age_s = self._findings, view.report.duration_s - view.analysed_s
        title = f"Findings ({len(view.report.findings)})"
        title += f", as of {duration(age_s)} ago" * (age_s > _FRESH_S)
        self._pane("findings").show(
            len(lines) + 1, lambda number, width: lines[number - 1] if number else Text(title)
        )
        wanted = {name: self._pane(name).virtual_size.height for name in (*_TABLES, "findings")}
        heights = _shared(screen.height - _FIXED_LINES, wanted)
        for name in _TABLES:
            self._pane(name).styles.height = heights[name]

    def _draw_table(self, pane: _Pane, table: LiveTable) -> None:
        def line(number: int, width: int) -> Text:
            if not number:
                return table.header(width)
            return table.line(number - 1, width, ascii_only=self._ascii_only)

        pane.display = bool(table)
        pane.show(len(table) + bool(table), line)


def _shared(lines: int, wanted: dict[str, int]) -> dict[str, int]:
    """Deal the lines in turn to the panes that want more. The findings get two at a turn."""
    given = dict.fromkeys(wanted, 0)
    turns = (name for name in (*wanted, "findings") * lines if given[name] < wanted[name])
    for name in islice(turns, max(lines, 0)):
        given[name] += 1
    return given


def show(follower: Follower, refresh_s: float) -> None:
    app = Top(follower, refresh_s)
    # Without the mouse, the terminal still lets text be selected, and a move costs nothing.
    if error := app.run(mouse=False):
        raise error
    if app.return_code:
        raise SystemExit(app.return_code)
