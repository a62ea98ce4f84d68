"""A stack's rows come in any order and any grouping, and its matrix has them in theirs."""

import msgspec
import numpy as np
import pytest

from poolq_shared.outputs import rows
from poolq_shared.outputs.row_list import Listed, RowList
from poolq_shared.outputs.stack import Stack
from poolq_shared.outputs.target import Row, Target


def in_groups(random, items):
    """Mostly as they come, with some from anywhere."""
    order = np.argsort(np.arange(len(items)) + random.choice([0, 0, 0, 9, -30], len(items)))
    groups = np.split(order, np.sort(random.integers(0, len(items), 4)))
    return [[items[at] for at in groups[n]] for n in random.permutation(5) if len(groups[n])]


@pytest.mark.parametrize("seed", range(40))
def test_the_matrix_has_each_jobs_rows_in_its_place(seed, tmp_path, monkeypatch):
    random, path, concat = np.random.default_rng(seed), tmp_path / "e.npy", seed % 2 == 1
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 5 * 8)  # A file's rows may lie in several blocks.
    files = [random.random((random.integers(8) if concat else 1, 1)) for _ in range(60)]
    saved = set()
    for _ in range(2):  # The second takes what it can from the first one's matrix.
        inputs = random.choice(60, 40, replace=seed % 4 > 1)
        inputs = np.sort(inputs) if seed % 8 > 3 else inputs
        jobs = []
        for position, n in enumerate(inputs):
            row = Row(2 * position, b"%d" % n, (1,), concat=concat, count=len(files[n]))
            recipe = f"{n:x}".rjust(30 + 2 * (seed % 3 == n % 7 == 0), "f" if n < 16 else "e")
            jobs.append((Target(bytes(path), recipe=recipe, row=row), n))
        stack, listed = Stack(path, overwrite=True), RowList()
        for group in in_groups(random, jobs):
            if new := [(target, [files[n]]) for target, n in group if n not in saved]:
                stack.rows.save(new)
            listed.add(Listed.of(target) for target, _ in group)
        stack.finish(jobs[0][0], listed, 80)
        saved = set(inputs)

        np.testing.assert_array_equal(np.load(path), np.concatenate([files[n] for n in inputs]))
        ids = [f"{n}#{at}" if concat else str(n) for n in inputs for at in range(len(files[n]))]
        assert (tmp_path / "e.ids.txt").read_text().split() == ids
        assert stack.findings().repeated_ids == len(ids) - len(set(ids))


@pytest.mark.parametrize("count", [2, 15, 16, 4097, 2**16])
def test_a_list_is_stored_as_one_and_a_later_job_replaces_an_earlier(count):
    jobs = [Listed(at, b"%d" % at, "0") for at in range(count)]
    listed = RowList(jobs[1:])
    listed.add([Listed(0, b"first try", "1")])
    jobs[-1] = Listed(count - 1, b"again", "2")
    listed.add([jobs[-1], jobs[0]])
    assert listed.encode() == msgspec.msgpack.encode(jobs)
