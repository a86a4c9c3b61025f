"""The typed record reads and writes the JSON of format 1."""

from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from mastercopy.run_record import Progress, RunRecord
from tests.support.launch import ROOT
from tests.support.programs import manifest, pretrain

RELEASED = manifest(ROOT / "tests/fixtures/format-1/2")["record"]


def read(content):
    return RunRecord.of(SimpleNamespace(record=content))


def test_the_first_releases_record_is_written_back_with_only_its_updates_added():
    assert read(RELEASED).to_json() == RELEASED | {"updates": RELEASED["schedule"]["num_iters"]}


def test_a_run_writes_every_key_of_the_first_release_in_its_old_form():
    pretrain("--train-iters 2 --fp16").succeeded()
    record = manifest("ck/glm/2")["record"]
    assert record.keys() - RELEASED.keys() == {"run", "tag", "updates", "global_batch_size"}
    for key, value in RELEASED.items():
        assert type(record[key]) is type(value), key
    for key in ("progress", "model", "tokenizer", "schedule", "loss_scale"):
        assert record[key].keys() == RELEASED[key].keys(), key
    assert record["flags"].keys() >= RELEASED["flags"].keys()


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
