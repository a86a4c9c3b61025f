"""A pytest plugin for `make test-gpu`, which installs nothing: it skips the tests that need an absent extra."""

import re
from importlib.util import find_spec

import pytest

EXTRAS = "deepspeed peft accelerate rouge_score s3fs boto3 moto flask flask_cors hypothesis".split()  # noqa: SIM905
_COMPLAINT = re.compile(r"No module named '(\w+)")


def _skip_if_an_extra_is_absent(report):
    named = _COMPLAINT.findall(str(report.longrepr)) if report.failed else []
    if absent := [name for name in named if name in EXTRAS and not find_spec(name)]:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"{absent[0]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_an_extra_is_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_an_extra_is_absent((yield))
