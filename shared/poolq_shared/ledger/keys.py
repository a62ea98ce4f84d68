"""The name of every key in Redis. The Lua scripts get them from here, as their table `keys`.

A key's name is a stored format. docs/architecture.md says what each one holds.
"""

PREFIX = "poolq:"


class Key(str):
    """A name. Calling it fills in each `{}`."""

    __slots__ = ()
    __call__ = str.format


batch = Key(PREFIX + "batch:{}")
outcomes = Key(PREFIX + "batch:{}:outcomes")
open_requests = Key(PREFIX + "batch:{}:open")
written = Key(PREFIX + "batch:{}:written")
tiled = Key(PREFIX + "batch:{}:tiled")
open_batches = PREFIX + "batches:open"
recent_batches = PREFIX + "batches:recent"

request = Key(PREFIX + "request:{}")
inputs = Key(PREFIX + "inputs:{}")
outputs = Key(PREFIX + "outputs:{}:{}")
cancelled = Key(PREFIX + "cancelled:{}")

queues = PREFIX + "queues"
queue = Key(PREFIX + "queue:{}")
waiting = Key(PREFIX + "waiting:{}")
movable = Key(PREFIX + "movable:{}")
gate = Key(PREFIX + "gate:{}")

workers = PREFIX + "workers"
serving = Key(PREFIX + "serving:{}")

state = PREFIX + "state"
leases = PREFIX + "leases"
timeouts = PREFIX + "timeouts"
expiries = PREFIX + "expiries"
room = PREFIX + "room"
freed = PREFIX + "freed"


def batch_of_store(store: str) -> str:
    """The batch that a key of `inputs` or `outputs` belongs to."""
    return store.removeprefix(PREFIX).split(":")[1]


def as_lua() -> str:
    """The names above as a Lua table, in which a `Key` is a function."""
    entries = []
    for name, value in globals().items():
        if isinstance(value, str) and value.startswith(PREFIX):
            text = repr(value).format("' .. a .. '", "' .. b .. '").removesuffix(" .. ''")
            is_pattern = isinstance(value, Key)
            entries.append(
                f"{name} = " + (f"function(a, b) return {text} end" if is_pattern else text)
            )
    return f"local keys = {{{', '.join(entries)}}}"
