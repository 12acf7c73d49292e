import pytest

from apportion.views import AllocationView, LiveJobView
from apportion_cli.foreground import StatusNotes


def job(state):
    return LiveJobView.model_construct(name="j", state=state, reason=None)


def evicted(number):
    return AllocationView.model_construct(id=number, outcome="evicted", reason=f"cause {number}")


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("pending", "job j was evicted, and will run again: cause 1\n"),
        ("cancelled", "job j was evicted: cause 1\n"),
        ("succeeded", "job j was evicted: cause 1\n"),
    ],
)
def test_only_a_job_that_can_run_again_is_said_to(capfd, state, expected):
    StatusNotes(is_new=True).update(job(state), [evicted(1)])
    assert capfd.readouterr().err == expected


def test_for_an_existing_job_only_later_evictions_are_reported_and_each_once(capfd):
    notes = StatusNotes(is_new=False)
    for attempts in ([evicted(1)], [evicted(1), evicted(2)], [evicted(1), evicted(2)]):
        notes.update(job("pending"), attempts)
    assert capfd.readouterr().err == "job j was evicted, and will run again: cause 2\n"
