"""A test's child program starts without pytest, and its checks can still fail."""

import sys

import pytest

from harness import play


@pytest.mark.any_driver
@pytest.mark.parametrize("decorated", [pytest.param(1, marks=pytest.mark.any_driver)])
def look_for_pytest(_):
    print("_pytest" in sys.modules)


def test_decorators_do_not_load_pytest(tmp_path):
    assert play(look_for_pytest, tmp_path).stdout == "False\n"


def expect_an_error(_, divisor):
    with pytest.raises(ZeroDivisionError):
        assert 1 / divisor == pytest.approx(1)


def test_pytests_own_checks_are_the_real_ones(tmp_path):
    play(expect_an_error, tmp_path, 0)
    assert "DID NOT RAISE" in play(expect_an_error, tmp_path, 1, status=1).stderr
    assert "AssertionError" in play(expect_an_error, tmp_path, 2, status=1).stderr
