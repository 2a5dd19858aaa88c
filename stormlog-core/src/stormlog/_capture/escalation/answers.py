"""Answer `inspect`, whether the job has called it or the command has sent a request."""

from collections.abc import Callable

from stormlog._census.census import Snapshot, Surveyor
from stormlog._census.inside import look_into
from stormlog._census.last_looks import changes_on
from stormlog._census.safe_read import Rest
from stormlog._model.looks import Answer, Question
from stormlog._model.observations import Census


def answer(
    question: Question, surveyor: Surveyor, rest: Rest, store: Callable[[Snapshot], Census]
) -> Answer:
    """`store` adds a look at the whole process to the recording. One into a holder is not kept."""
    if question.holder is not None:
        return look_into(question.holder, question.top, surveyor, rest)
    snapshot = surveyor.take(rest, is_wide=True)
    devices = store(snapshot).devices
    return Answer(devices=devices, changes=tuple(changes_on(devices, snapshot)))
