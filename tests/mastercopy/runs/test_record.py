"""The typed record reads and writes the JSON of format 1."""

from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from arguments.old_records import upgrade_record
from mastercopy.runs.record import Progress, RunRecord
from tests.support.launch import ROOT
from tests.support.programs import manifest

RELEASED = manifest(ROOT / "tests/fixtures/format-1/2")["record"]


def read(content):
    return RunRecord.of(upgrade_record(SimpleNamespace(record=content, attachment=lambda _: None)))


def test_counts_that_stored_records_lack_or_hold_beside_their_progress_are_read():
    assert read(RELEASED).progress.updates == RELEASED["schedule"]["num_iters"]
    progress = read(RELEASED | {"updates": 7, "validations_since_best": 3}).progress
    assert (progress.updates, progress.validations_since_best) == (7, 3)


def test_a_stored_text_key_is_one_name_or_none():
    assert read(RELEASED).flags["text_key"] == []
    record = read(RELEASED | {"flags": RELEASED["flags"] | {"text_key": "body"}, "asked": {"text_key": "body"}})
    assert record.flags["text_key"] == record.asked["text_key"] == ["body"]


def test_keys_of_a_later_release_are_left_out():
    assert read(RELEASED | {"later": 1}) == read(RELEASED)


@given(st.integers(0), st.integers(0), st.none() | st.booleans(), st.none() | st.just({}), st.booleans())
def test_a_record_survives_its_json(iteration, updates, rolling, loss_scale, has_progress):
    progress = (
        Progress(iteration, 3 * iteration, updates=updates, validations_since_best=updates % 3)
        if has_progress
        else None
    )
    record = replace(read(RELEASED), iteration=iteration, progress=progress, rolling=rolling, loss_scale=loss_scale)
    assert read(record.to_json()) == record
    assert None not in record.to_json().values()
