"""`Client.stream`: keeps a few requests ahead of its reader, and forgets what it has yielded."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from math import inf

from poolq.outcome import Outcome
from poolq.submit.submission import Submission
from poolq_shared.jobs.arguments import Order

# Requests for each slot: one running, and enough queued that it never waits for the reader.
_AHEAD = 3
# Inputs that come slowly are sent as they come, rather than held to fill a pack.
_PACK_SECONDS = 0.05


def stream(submission: Submission, orders: Iterable[Order], *, ordered: bool) -> Iterator[Outcome]:
    tracker, yielded = submission.tracker, 0
    ends: deque[int] = deque()  # The batch's size after each request that is not fully yielded.

    def ready() -> bool:
        return yielded in tracker.records if ordered else bool(tracker.records)

    def drain(leave: int) -> Iterator[Outcome]:
        nonlocal yielded
        tracker.refresh()
        while ready() or (len(ends) > leave and tracker.wait(ready, inf, "the stream")):
            yield tracker.take(yielded if ordered else tracker.oldest())
            yielded += 1
            while ends and ends[0] <= yielded:
                ends.popleft()
        tracker.trim()

    sent, sent_at = 0, time.monotonic()
    try:
        for order in orders:
            submission.add(order)
            if time.monotonic() - sent_at > _PACK_SECONDS:
                submission.flush()
            if tracker.size > sent:
                ends.append(sent := tracker.size)
                yield from drain(_AHEAD * max(submission.slots, 1))
                sent_at = time.monotonic()
        submission.finish()
        if tracker.size > sent:
            ends.append(tracker.size)
        yield from drain(0)
    except BaseException:  # The reader has gone, or the inputs have failed.
        submission.drop()
        raise
