"""`Client.stream` for asyncio: one task feeds a `Stream`, while its reader takes from it."""

import asyncio
import contextvars
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Sized,
)
from concurrent.futures import Future
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Any

from poolq.aio.link import Link
from poolq.collect.waiter import in_thread
from poolq.outcome import Outcome
from poolq.submit.stream import PACK_SECONDS, Stream
from poolq_shared.jobs.arguments import Arguments

JobsOf = Callable[[Iterable[Any]], Iterable[Arguments]]
_TAKE_AT_ONCE = 256
# For an input that is under way when the reader leaves. Its generator is busy until then.
_INPUT_SECONDS = 5
_END = object()


class _OwnThread:
    """For inputs that may wait for ever. An executor's thread would then hold up the exit."""

    def __init__(self) -> None:
        self._calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        threading.Thread(target=self._serve, name="poolq-stream", daemon=True).start()

    def run(self, call: Callable[[], Any]) -> "asyncio.Future[Any]":
        self._calls.put((call, future := Future[Any]()))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


class Streaming:
    def __init__(self, link: Link, stream: Stream, jobs_of: JobsOf) -> None:
        self._link, self._stream, self._jobs_of = link, stream, jobs_of
        self._sent, self._taken = asyncio.Event(), asyncio.Event()
        self._adding: asyncio.Future[Any] | None = None
        self._is_dropped = self._awaits_input = False

    async def outcomes(
        self, inputs: Iterable[Any] | AsyncIterable[Any]
    ) -> AsyncGenerator[Outcome, None]:
        stream, feeding = self._stream, asyncio.create_task(self._feed(inputs))
        feeding.add_done_callback(lambda _: self._sent.set())
        self._link.wakes_on_close.add(self._sent)
        try:
            while not (feeding.done() and stream.is_empty):
                if feeding.done():
                    feeding.result()
                if stream.is_empty:
                    self._link.require_open()
                    await self._sent.wait()
                    self._sent.clear()
                    continue
                await self._link.waiter.until(stream.collector, stream.is_ready, "the stream")
                for outcome in await self._link.waiter.in_thread(self._take):
                    yield outcome
                self._taken.set()
            feeding.result()
        except BaseException:  # The reader has gone, or the inputs have failed.
            feeding.cancel()
            self._is_dropped = True
            if self._adding and self._awaits_input:  # It will add nothing more.
                await asyncio.wait([self._adding], timeout=_INPUT_SECONDS)
                self._adding.cancel()
            await asyncio.gather(feeding, *filter(None, [self._adding]), return_exceptions=True)
            await in_thread(stream.drop)
            raise
        finally:
            self._link.wakes_on_close.discard(self._sent)

    def _take(self) -> list[Outcome]:
        stream, taken = self._stream, list[Outcome]()
        while stream.is_ready() and len(taken) < _TAKE_AT_ONCE:
            taken.append(stream.take())
        stream.collector.trim()
        return taken

    async def _feed(self, inputs: Iterable[Any] | AsyncIterable[Any]) -> None:
        if isinstance(inputs, AsyncIterable):
            await self._feed_as_they_come(aiter(inputs))
        elif isinstance(inputs, Sized):
            await self._add_all(inputs)
        else:  # It may wait for data, which must hold up no submit.
            with closing(_OwnThread()) as thread:
                await self._add_all(inputs, thread)
        await self._step(self._stream.finish)

    async def _feed_as_they_come(self, inputs: AsyncIterator[Any]) -> None:
        """An input may wait for the outcomes of those before it."""
        context = contextvars.copy_context()

        async def following() -> Any:
            return await anext(inputs, _END)

        while True:
            coming = asyncio.create_task(following(), context=context)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(coming), PACK_SECONDS)
                if not coming.done():
                    await self._step(self._stream.flush)
                if (x := await coming) is _END:
                    return
            finally:
                coming.cancel()
            await self._add_all([x])

    async def _add_all(self, inputs: Iterable[Any], thread: _OwnThread | None = None) -> None:
        def jobs() -> Iterator[Arguments]:
            yield from self._jobs_of(inputs)

        def send_one_pack() -> bool:
            while True:
                self._awaits_input = True
                job = None if self._is_dropped else next(rest, None)
                self._awaits_input = False
                if job is None or self._is_dropped:
                    return False
                if self._stream.add(job):
                    return True

        rest = jobs()
        while await self._step(send_one_pack, thread):
            pass

    async def _step(self, call: Callable[[], Any], thread: _OwnThread | None = None) -> Any:
        """Runs it once the reader has caught up. What has begun is never left half done."""
        while self._stream.is_full:
            self._taken.clear()
            await self._taken.wait()
            self._stream.resume()
        self._link.require_open()
        self._adding = thread.run(call) if thread else self._link.submitting(call)
        answer = await asyncio.shield(self._adding)
        self._sent.set()
        return answer
