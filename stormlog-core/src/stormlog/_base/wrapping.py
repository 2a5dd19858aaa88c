"""Decorate a function so that a block lasts as long as its work, which may outlast the call."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from typing import Any

Function = Callable[..., Any]
Block = Callable[[], AbstractContextManager[Any]]


class Movable:
    """A block that is tied to its thread or task, and can go on in another."""

    def _step_out(self) -> object:
        raise NotImplementedError

    def _step_in(self) -> None:
        raise NotImplementedError


def within_block(function: Function, block: Block) -> Function:
    """A generator or a coroutine is inside its block from its first step until it ends."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(within_block(function.__func__, block))
    if maker := _MAKERS.get(getattr(function, "__code__", None)):
        wrapper = maker(within_block(function.__wrapped__, block))  # type: ignore[attr-defined]
    elif kind := _kind_of(function):
        wrapper = kind(function, block)
    elif inspect.isfunction(function) and _kind_of(inspect.unwrap(function)):
        wrapper = _decorated(function, block)
    else:
        wrapper = _plain(function, block)
    # An object's attributes, such as a model's weights, are not the wrapper's.
    updated = ("__dict__",) if hasattr(function, "__name__") else ()
    return functools.update_wrapper(wrapper, function, updated=updated)


def is_not_yet_run(result: object) -> bool:
    """Whether a call that gave this has left its work for later."""
    return any(is_one(result) for is_one, _ in _RESULTS)


def _kind_of(function: Function) -> Callable[[Function, Block], Function] | None:
    for candidate in (function, type(function).__call__):
        if inspect.iscoroutinefunction(candidate):
            return _coroutine
        if inspect.isgeneratorfunction(candidate):
            return _generator
        if inspect.isasyncgenfunction(candidate):
            return _async_generator
    return None


def _plain(function: Function, block: Block) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    return wrapper


def _coroutine(function: Function, block: Block) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    return wrapper


def _generator(function: Function, block: Block) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block():
            return (yield from function(*args, **kwargs))

    return wrapper


def _async_generator(function: Function, block: Block) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with block():
            inner = function(*args, **kwargs)
            # What passes through is taken out of these, so that it lives no longer for it.
            steps, values = [_first_step(inner)], []
            while True:
                try:
                    values.append(await steps.pop())
                except StopAsyncIteration:
                    return
                try:
                    steps.append(inner.asend((yield values.pop())))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:  # noqa: BLE001 - it is the generator's to handle
                    steps.append(inner.athrow(error))

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """An event loop that knew of it would close it and its wrapper at once, which is an error."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _decorated(function: Function, block: Block) -> Function:
    """Another decorator may run the generator or coroutine behind it, or may hand it on."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(_until_dropped(opened := block()))
            result = function(*args, **kwargs)
            kind = next((kind for is_one, kind in _RESULTS if is_one(result)), None)
            if kind is None:
                return result
            rest = stack.pop_all()
        if isinstance(opened, Movable):
            opened._step_out()

        def resume() -> ExitStack:
            if isinstance(opened, Movable):
                opened._step_in()
            return rest

        return kind(lambda: result, resume)()

    return wrapper


@contextmanager
def _until_dropped(block: AbstractContextManager[Any]) -> Iterator[None]:
    """As a generator, this also ends the block if nothing ever runs the result."""
    with block:
        yield


_RESULTS = (
    (inspect.iscoroutine, _coroutine),
    (inspect.isgenerator, _generator),
    (inspect.isasyncgen, _async_generator),
)
# By the code of the functions that they return.
_MAKERS: dict[object, Function] = {
    maker(len).__code__: maker  # type: ignore[arg-type]
    for maker in (contextmanager, asynccontextmanager)
}
