"""Two runs on one Zarr output in a bucket, with their steps in the worst order."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import zarr

import poolq
from poolq_shared.storage import bucket_work, outputs_of
from poolq_shared.storage.bucket_claims import claim_of, claim_place, close_claim
from poolq_shared.storage.bucket_objects import BUCKETS
from poolq_shared.storage.locations import locate


@pytest.fixture
def place(bucket):
    return locate(bucket / "y.zarr")


def begin(place, recipe):
    def create(folder):
        zarr.create_array(folder / "draft", shape=(2,), chunks=(1,), dtype="u1")

    return outputs_of(place).begin_work(place, recipe, False, b"plan", create)


def finish(work, data):
    work.write("c/0", data)
    work.commit()


def recipe_at(place):
    return outputs_of(place).existing(place).recipe


def test_a_late_write_of_a_run_that_was_taken_over_replaces_nothing(bucket, place):
    old, new = begin(place, "a"), begin(place, "b")
    new.write("c/0", b"new")
    old.write("c/1", b"old")
    new.write("c/1", b"new")
    old.write("c/7", b"old")
    for late in (lambda: old.write("c/0", b"old"), old.commit):
        with pytest.raises(poolq.NotFound, match="taken over"):
            late()
    new.commit()
    assert bucket.names("y.zarr/") == ["y.zarr/c/0", "y.zarr/c/1", "y.zarr/zarr.json"]
    assert {bucket.get("y.zarr/c/0"), bucket.get("y.zarr/c/1")} == {b"new"}


@pytest.mark.parametrize("recipe", "ab")
def test_chunks_that_a_run_creates_after_the_next_has_finished_are_removed(bucket, place, recipe):
    old = begin(place, recipe)
    assert close_claim(place, claim_of(place))
    bucket_work.delete([claim_place(place)])
    finish(begin(place, "a"), b"new")
    old.write("c/1", b"old")
    old.twin().write("c/7", b"old")
    assert recipe_at(place) == "a"
    assert bucket.names("y.zarr/") == ["y.zarr/c/0", "y.zarr/zarr.json"]


def test_nothing_is_removed_from_an_output_that_its_user_added_to(bucket, place):
    old = begin(place, "a")
    finish(begin(place, "b"), b"new")
    old.write("c/1", b"old")
    bucket.put("y.zarr/notes.txt", b"mine")
    assert recipe_at(place) is None
    assert len(bucket.names("y.zarr/")) == 4


def test_a_chunk_that_its_user_copied_from_another_output_stays(bucket, place):
    finish(begin(place, "a"), b"new")
    finish(begin(other := locate(bucket / "other.zarr"), "b"), b"other")
    source = {"Bucket": place.host, "Key": (other / "c/0").key}
    bucket.server.raw.copy_object(Bucket=place.host, Key=(place / "c/1").key, CopySource=source)
    assert BUCKETS.get(place / "c/1").note
    assert (recipe_at(place), bucket.get("y.zarr/c/1")) == (None, b"other")


def test_a_run_that_ends_deletes_no_claim_of_the_next(bucket, place, monkeypatch):
    delete, begun = bucket_work.delete, []

    def after_the_next_has_tried(urls):
        if claim_place(place) in urls and not begun:
            begun.append(thread.submit(begin, place, "b"))
            wait(begun, 1)
        delete(urls)

    monkeypatch.setattr(bucket_work, "delete", after_the_next_has_tried)
    with ThreadPoolExecutor(1) as thread:
        finish(begin(place, "a"), b"old")
    finish(begun[0].result(), b"new")
    assert (recipe_at(place), bucket.get("y.zarr/c/0")) == ("b", b"new")
    assert bucket.names(".poolq/") == []


def test_a_run_that_found_its_output_done_leaves_the_next_one_alone(place):
    finish(begin(place, "a"), b"old")
    new = begin(place, "b")
    outputs_of(place).clear_work(place, "a")
    finish(new, b"new")
    assert recipe_at(place) == "b"


def test_a_claim_that_was_closed_and_never_deleted_is_taken_over(bucket, place):
    begin(place, "a")
    assert close_claim(place, claim_of(place))
    finish(begin(place, "a"), b"new")
    assert (recipe_at(place), bucket.names(".poolq/")) == ("a", [])


def test_runs_of_one_job_keep_the_first_chunk_unless_they_add_to_it(bucket, place):
    first, second = begin(place, "a"), begin(place, "a")
    first.write("c/0", b"one device's")
    second.write("c/0", b"another's")
    first.write("c/1", b"half")
    second.write("c/1", bytes(second.read("c/1")) + b" and half")
    assert [bucket.get(f"y.zarr/c/{n}") for n in "01"] == [b"one device's", b"half and half"]


@pytest.mark.parametrize("missed", ["0", "zarr.json"])
def test_a_listing_that_missed_a_late_object_makes_no_output_foreign(place, monkeypatch, missed):
    finish(begin(place, "a"), b"data")
    whole = BUCKETS.objects(place)
    listings = iter([[each for each in whole if each.name != missed], whole])
    monkeypatch.setattr(BUCKETS, "objects", lambda folder: next(listings))
    assert recipe_at(place) == "a"
