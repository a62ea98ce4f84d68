"""`mode`, the most frequent label: `vote` for small windows and `tally` for any."""

from poolq_worker.engine.cpu.codegen.kernel import Kernel, OutputRow
from poolq_worker.engine.cpu.codegen.taps import Batch, Tap, batches
from poolq_worker.engine.cpu.flow import Variable
from poolq_worker.engine.cpu.values import State, Value

# 2**64 over the golden ratio: a product with it spreads any run of labels evenly.
_SPREAD = 0x9E37_79B9_7F4A_7C15


def vote(kernel: Kernel, row: OutputRow) -> None:
    """Compares every pair of taps, for a vector of windows and without a branch."""
    with batches(kernel, row, kernel.lanes) as batch:
        taps: list[Tap] = []
        batch.each_tap(taps.append)
        leader: State = (taps[0].elements.like(0),) * 2
        for i, (label, real, _) in enumerate(taps):
            # Only a label's first tap gets all its votes, which is enough for it to lead.
            votes = label.like(1)
            for other in taps[i + 1 :]:
                votes = (other.real & other.elements.equals(label)).where(votes + 1, votes)
            leader = _lead(leader, label, real.where(votes, 0))
        _write(kernel, batch, *leader)


def tally(kernel: Kernel, begin: Value, end: Value) -> None:
    """Counts one window at a time in a hash table, which is never more than half full.

    A slot holds a label and `floor` plus its votes. Raising `floor` empties the table.
    """
    code, table = kernel.code, kernel.arrays["scratch"]
    table.clear(kernel.lanes)
    slots, floor = table.size >> 1, Variable(code.constant(0))

    def visit(tap: Tap) -> None:
        label, (empty,) = tap.elements.scalar(), floor.get()
        key = label.to("int64")
        hashed = (key.view("uint64") * _SPREAD) >> 32
        slot = Variable(((hashed * slots) >> 32).view("int64") * 2)

        def taken() -> Value:
            (at,) = slot.get()
            return (table.load(at + 1) > empty) & ~table.load(at).equals(key)

        with code.when(tap.real.scalar()):
            with code.as_long_as(taken):
                following = slot.get()[0] + 2
                slot.set((following < table.size).where(following, 0))
            (at,) = slot.get()
            raised = table.load(at + 1).maximum(empty) + 1
            table.store(at, key)
            table.store(at + 1, raised)
            leader.set(*_lead(leader.get(), label, raised - empty))

    with kernel.rows(begin, end) as row, batches(kernel, row, 1) as batch:
        leader = Variable(code.constant(0, kernel.x.dtype), code.constant(0))
        batch.each_tap(visit)
        floor.set(floor.get()[0] + leader.get()[1])
        _write(kernel, batch, *map(code.constant(0, lanes=1).like, leader.get()))


def _lead(leader: State, label: Value, votes: Value) -> State:
    """The label with more votes, or the smaller on a tie, and its votes."""
    wins = (votes > leader[1]) | (votes.equals(leader[1]) & (label < leader[0]))
    return wins.where(label, leader[0]), votes.maximum(leader[1])


def _write(kernel: Kernel, batch: Batch, label: Value, votes: Value) -> None:
    if omit := kernel.spec.omit:
        label = (votes > 0).where(label, kernel.mode.fill(label, omit.nodata))
    kernel.y.write(batch.target, label)
