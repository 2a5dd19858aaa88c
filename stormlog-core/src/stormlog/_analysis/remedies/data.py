"""Remedies for data: what is kept for nothing, held twice, or waiting in a library's buffer."""

import re
from collections.abc import Iterable, Iterator

from stormlog._analysis.peak.labels import FREED
from stormlog._analysis.peak.processes import COPIES, QUEUE
from stormlog._analysis.remedies import reading
from stormlog._analysis.remedies.reading import NOTABLE
from stormlog._model import repeats
from stormlog._model.observations import Unused
from stormlog._model.origins.activities import LOADING
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.recording import grouped
from stormlog._model.remedies import Change, Situation, keeping, total

_JOINS = ("concatenate", "concat", "cat", "stack", "vstack", "hstack", "array", "asarray", "tensor")
_JOINING = re.compile(rf"(?:{'|'.join(_JOINS)})\(")
# By holder: the change, and the share of the buffer that stays.
_BUFFERS = {
    "the buffer of shuffle()": (
        "Call shuffle() before the map() that decodes, so that its buffer holds indices or file"
        " names. Or lower its buffer_size, which shuffles less well.",
        0.0,
    ),
    "the buffer of cache()": ("Give cache() a filename, so that it keeps the data on disk.", 0.0),
    "the buffer of prefetch()": ("Halve the buffer_size of prefetch().", 0.5),
}


def unused_variables(situation: Situation) -> Iterator[Change]:
    """Of the censuses that found one variable unused, the one that saves most."""
    changes = [(e, each) for e in situation.events(Unused) for each in _deleting(situation, e)]
    deleted: set[str] = set()
    for unused, change in sorted(changes, key=lambda pair: situation.after([pair[1]])):
        if deleted.isdisjoint(unused.variables):
            deleted.update(unused.variables)
            yield change


def is_held_by(part: PeakPart, unused: Unused) -> bool:
    holder = part.holder or ""
    return holder.endswith(unused.scope) and re.split(r"\W", holder)[0] in unused.variables


def _deleting(situation: Situation, unused: Unused) -> Iterator[Change]:
    parts = situation.parts(lambda part: is_held_by(part, unused), NOTABLE)
    if not (parts and (size := unused.bytes.get(situation.device))):
        return
    last, lines = unused.last_use, {part.location for part in parts}
    kept = max(1 - size / total(parts), 0)

    def is_theirs(part: PeakPart) -> bool:
        return is_held_by(part, unused) or (not part.holder and part.location in lines)

    def replay(moment: Moment) -> Iterable[PeakPart]:
        calls = moment.running.stack if moment.running else ()
        here = [c.line for c in calls if (c.file, c.function) == (last.file, last.function)]
        is_needed = min(here) <= unused.done_line if here else moment.activity == LOADING
        return moment.parts if is_needed else keeping(kept, is_theirs)(moment)

    names = ", ".join(unused.variables)
    is_one_line = unused.done_line == last.line
    where = (
        "this statement" if is_one_line else f"the statement that ends at line {unused.done_line}"
    )
    yield Change(
        name=f"del {names}",
        advice=f"Add `del {names}` after {where}, which is the last to use"
        f" {'them' if unused.variables[1:] else 'it'}.",
        location=last,
        replay=replay,
    )


def is_joined(part: PeakPart) -> bool:
    return part.operation in _JOINS and not (part.module or is_gathered(part))


def joining(situation: Situation) -> tuple[PeakPart, list[PeakPart]] | None:
    """A result, and the pieces of the variable that its line names."""
    held = grouped(situation.parts(lambda part: part.holder), lambda part: part.holder or "")
    for result in filter(
        is_joined, filter(None, (*situation.parts(is_joined), situation.peak.running))
    ):
        source = (result.location and result.location.source) or ""
        names = re.findall(r"\w+", "".join(_JOINING.split(source)[1:]))
        for holder in (h for h in held if re.split(r"[ \[]", h)[0].rpartition(".")[2] in names):
            pieces = [part for part in held[holder] if part.location != result.location]
            is_one = total(pieces) < 2 * max(repeats.array_bytes(p) or 0 for p in held[holder])
            if total(pieces) >= 2 * NOTABLE * situation.peak.bytes and not is_one:
                return result, pieces
    return None


def preallocation(situation: Situation) -> Iterator[Change]:
    if not (found := joining(situation)):
        return
    result, pieces = found
    origins = set(map(repeats.origin, pieces))

    def replay(moment: Moment) -> Iterable[PeakPart]:
        joined = total(part for part in moment.parts if part.location == result.location)
        own = [part for part in moment.parts if repeats.origin(part) in origins]
        # What has not been joined yet is the rest of the result.
        return keeping(max(1 - joined / max(total(own), 1), 0), own.__contains__)(moment)

    name = (pieces[0].holder or "").partition(" in ")[0]
    yield Change(
        name="preallocation",
        advice=f"Preallocate the result and write each piece into it. To gather them in {name} and"
        " join them holds everything twice.",
        location=result.location,
        replay=replay,
    )


def loader_queue(situation: Situation) -> Iterator[Change]:
    parts = situation.parts(lambda part: part.holder == QUEUE, NOTABLE)
    if not (parts and reading.is_from(parts[0], "torch")):
        return
    loaders = [s for s in situation.settings_of("DataLoader") if s.values.get("prefetch_factor")]
    values = max((s.values for s in loaders), key=lambda v: v["prefetch_factor"], default={})
    workers, ahead = values.get("num_workers", 0), values.get("prefetch_factor", 0)
    advice, kept = "Halve the DataLoader's prefetch_factor, or else its num_workers.", 0.5
    if workers * ahead == 1:
        return
    if workers:
        name, old = ("prefetch_factor", ahead) if ahead > 1 else ("num_workers", workers)
        new = 2 if old > 2 and ahead > 1 else old // 2
        advice = f"Lower the DataLoader's {name} from {old} to {new}."
        # The job holds one batch more.
        kept = (workers * ahead * new / old + 1) / (workers * ahead + 1)
    yield Change(
        name="a shorter queue",
        advice=f"{advice} Batches wait in memory, num_workers times prefetch_factor of them.",
        location=reading.line_of(loaders) or parts[0].location,
        replay=keeping(kept, lambda part: part.holder == QUEUE),
        changes="speed",
    )


def fewer_workers(situation: Situation) -> Iterator[Change]:
    parts = situation.parts(lambda part: part.holder == COPIES, 2 * NOTABLE)
    if parts:
        setting = "num_workers" if reading.is_from(parts[0], "torch") else "the number of workers"
        yield Change(
            name="fewer workers",
            advice=f"Halve {setting}. Each has copied the pages of the objects that it has read.",
            location=parts[0].location,
            replay=keeping(0.5, lambda part: part.holder in (COPIES, QUEUE)),
            changes="speed",
        )


def pipeline_buffers(situation: Situation) -> Iterator[Change]:
    for holder, (advice, kept) in _BUFFERS.items():
        yield from _smaller_buffer(situation, holder, advice, kept)


def _smaller_buffer(
    situation: Situation, holder: str, advice: str, kept: float
) -> Iterator[Change]:
    def is_its_own(part: PeakPart) -> bool:
        # What an earlier epoch's buffer has left behind.
        is_read = any("get_next" in (call.function or "") for call in part.stack)
        return part.holder == holder or (part.holder == FREED and is_read)

    if parts := situation.parts(lambda part: part.holder == holder, NOTABLE):
        yield Change(
            name=f"a smaller {holder.removeprefix('the ')}",
            advice=advice,
            location=parts[0].location,
            replay=keeping(kept, is_its_own),
            changes=None if "shuffle" in holder else "speed",
        )


def is_gathered(part: PeakPart) -> bool:
    """By Hugging Face's Trainer, as it evaluates."""
    return ((part.library and part.library.file) or "").endswith("trainer_pt_utils.py")


def gathered_predictions(situation: Situation) -> Iterator[Change]:
    if parts := situation.parts(is_gathered, NOTABLE):
        yield Change(
            name="reduced logits",
            advice="Give the Trainer a preprocess_logits_for_metrics that keeps only what the"
            " metrics need, such as the argmax, or set batch_eval_metrics=True. It gathers every"
            " batch's logits.",
            location=parts[0].location,
            replay=keeping(0, is_gathered),
        )

    def is_predicted(part: PeakPart) -> bool:
        return reading.is_from(part, "keras") and part.holder == "outputs in Trainer.predict()"

    if parts := situation.parts(is_predicted, NOTABLE):
        yield Change(
            name="predict_on_batch",
            advice="Call predict_on_batch in a loop, and reduce or save each result, or write it"
            " into a preallocated array. Keras's predict gathers them all, and then joins them.",
            location=parts[0].location,
        )

    def is_kept(part: PeakPart) -> bool:
        return "predict_loop._predictions" in (part.holder or "")

    if parts := situation.parts(is_kept, NOTABLE):
        yield Change(
            name="return_predictions=False",
            advice="Call predict with return_predictions=False, and save each batch's with a"
            " BasePredictionWriter.",
            location=reading.outermost_call(parts[0]),
            replay=keeping(0, is_kept),
        )
