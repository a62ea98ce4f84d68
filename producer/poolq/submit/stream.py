"""`Client.stream`: keeps a few requests ahead of its reader, and forgets what it has yielded."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from math import inf

from poolq.outcome import Outcome
from poolq.submit.submission import Submission
from poolq_shared.jobs.arguments import Arguments

# Requests for each slot: one running, and enough queued that it never waits for the reader.
_AHEAD = 3
# Inputs that come slowly are sent as they come, rather than held to fill a pack.
_PACK_SECONDS = 0.05


def stream(
    submission: Submission, jobs: Iterable[Arguments], *, ordered: bool
) -> Iterator[Outcome]:
    collector, yielded = submission.collector, 0
    ends: deque[int] = deque()  # The batch's size after each request that is not fully yielded.

    def ready() -> bool:
        return yielded in collector.records if ordered else bool(collector.records)

    def drain(leave: int) -> Iterator[Outcome]:
        nonlocal yielded
        collector.refresh()
        while ready() or (len(ends) > leave and collector.wait(ready, inf, "the stream")):
            yield collector.take(yielded if ordered else collector.oldest())
            yielded += 1
            while ends and ends[0] <= yielded:
                ends.popleft()
        collector.trim()

    sent, sent_at = 0, time.monotonic()
    try:
        for arguments in jobs:
            submission.add(arguments)
            if time.monotonic() - sent_at > _PACK_SECONDS:
                submission.flush()
            if collector.size > sent:
                ends.append(sent := collector.size)
                yield from drain(_AHEAD * max(submission.slots, 1))
                sent_at = time.monotonic()
        submission.finish()
        if collector.size > sent:
            ends.append(collector.size)
        yield from drain(0)
    except BaseException:  # The reader has gone, or the inputs have failed.
        submission.drop()
        raise
