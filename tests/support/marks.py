"""Which cases of a matrix run by default. The others run under `make test-sweeps`, or a target of their own."""

import itertools

import pytest


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def matrix(*axes, quick):
    """Every combination, of which those in `quick` run by default."""
    cases = list(itertools.product(*axes))
    assert all(case in cases for case in quick)
    return [case if case in quick else long(*case) for case in cases]


def few_by_default(cases, *quick):
    """For one axis."""
    assert set(quick) <= set(cases)
    return [case if case in quick else long(case) for case in cases]
