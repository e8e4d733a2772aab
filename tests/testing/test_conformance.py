import pytest

from snncore import testing

CASES = testing.cases()
FORMAT_CASES = testing.cases(precision=True)[len(CASES) :]
TASK_CASES = testing.cases(tasks=True)[len(CASES) :]


@pytest.mark.parametrize("case", CASES + TASK_CASES, ids=lambda case: case.name)
def test_case(backend, device, case):
    case.run(backend, device)


@pytest.mark.parametrize("case", FORMAT_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("name", ["reference", "triton"])
def test_format(name, device, case):
    case.run(name, device)


def test_names_are_unique():
    cases = CASES + FORMAT_CASES + TASK_CASES
    assert len({case.name for case in cases}) == len(cases)
