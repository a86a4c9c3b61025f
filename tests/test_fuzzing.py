import random

import pytest

from tests.fuzzing import PARSERS, is_accepted

SCRAPS = [b"", b'"', b",", b"\n", b"[", b"{}", b"null", b"-1", b"1e999", b"\xff", b"\\", b"true"]


@pytest.mark.parametrize("number", range(len(PARSERS)))
def test_damaged_files_end_in_a_result_or_a_clear_error(number):
    whole, rng = PARSERS[number][2], random.Random(number)
    assert is_accepted(".", number, whole)
    places = [rng.randrange(len(whole)) for _ in range(100)]
    damaged = [whole[:place] + rng.choice(SCRAPS) + whole[place + rng.randrange(6) :] for place in places]
    assert False in [is_accepted(".", number, content) for content in damaged]
