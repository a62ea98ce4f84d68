"""A tick's work is bounded, however many requests wait."""

import pytest

from tests.processes import Fleet
from tests.ticks import BACKLOGS, make_timeouts_due, queue_requests, tick_statistics


def commands_of_ticks(requests, settings):
    """Those of an ordinary tick, and of one that finds every timeout due."""
    with Fleet() as fleet:
        tick_statistics(fleet)  # It loads the script.
        queue_requests(fleet.url, requests, settings)
        assert len(fleet.redis.keys("poolq:request:*")) == requests
        ordinary = tick_statistics(fleet)
        make_timeouts_due(fleet)
        ticks = (ordinary, tick_statistics(fleet))
    return [{command: row["calls"] for command, row in tick.items()} for tick in ticks]


@pytest.mark.parametrize("kind", BACKLOGS)
def test_ten_times_the_backlog_adds_no_command_to_a_tick(kind):
    short, long = (commands_of_ticks(requests, BACKLOGS[kind]) for requests in (300, 3000))
    assert "lindex" in short[0], "the tick never looked at the queue"
    assert long == short
