"""Whether time limits free room for a job about as soon as its victims would."""

from tests.support.checker.occupancy import Occupancy
from tests.support.checker.reservations import is_at_risk
from tests.support.checker.times import latest_end


def soon_after(grace):
    """*About as soon* is a limit within a minute of the victims' grace, and an exit within that grace or a minute."""
    return grace + 60 + max(grace, 60)


def may_wait_for_ends(model, job):
    """Whether some victims could be spared that way. If so, the job has not been missed."""
    soon = soon_after(max(each.grace for each in model.jobs))
    stays = [each for each in model.running if latest_end(each) > soon]
    increment = model.increment_of(job)
    return len(stays) < len(model.running) and Occupancy(model, stays).count(job, increment) == increment


def must_wait_for_ends(model, job, victims, held=()):
    """It counts only on what is sure: replicas that run already, and nodes that no reservation puts in doubt."""
    grace, increment = max(each.job.grace for each in victims), model.increment_of(job)
    soon = soon_after(grace)
    ending = {each for each in model.running if each.since < 0 <= latest_end(each) <= soon}
    ending = {each for each in ending if latest_end(each) - each.job.grace <= grace + 60}
    if not ending or Occupancy(model, [*model.running, *held]).count(job, increment) == increment:
        return False
    then = Occupancy(model, [*(each for each in model.running if each not in ending), *held])

    def is_sure(placed):
        return not any(is_at_risk(model, job, each.node, after) for each in placed for after in (0, soon))

    return then.count(job, increment) == increment and then.can_place([job] * increment, is_sure)
