import pytest

from apportion.callers import OWNER, Caller, sender_of
from apportion.errors import ForbiddenError

ANN = Caller("submitter", "ann-laptop", ("vision",), "ann")
LEAD = ANN._replace(is_lead=True)
TEAM = Caller("submitter", "team", ("vision",))


@pytest.mark.parametrize(
    ("user", "caller"),
    [
        ("viewer~wall", Caller("viewer", "wall")),
        ("submitter~ann~vision~a.b", Caller("submitter", "ann", ("vision", "a.b"))),
        ("submitter~lead~user~lead~until", Caller("submitter", "lead", ("user", "lead", "until"))),
        ("agent~node~+up", Caller("agent", "node", ("+up",))),
        ("submitter~ann-laptop~vision~+user=ann", ANN),
        ("admin~boss~+user=a.b", Caller("admin", "boss", (), "a.b")),
        ("viewer~guest~+until=1800000000", Caller("viewer", "guest", expires_s=1_800_000_000)),
        ("submitter~ann-laptop~vision~+user=ann~+lead~+until=5", LEAD._replace(expires_s=5)),
    ],
)
def test_a_user_name_says_all_of_a_caller(user, caller):
    assert (Caller.of(user), caller.user) == (caller, user)
    assert sender_of(caller.subject("apportion.v1.submit")) == caller


@pytest.mark.parametrize("user", ["apportion", "", "admin", "boss~ann"])
def test_any_other_user_name_is_the_owners(user):
    assert Caller.of(user) is OWNER


def test_a_job_belongs_to_the_account_or_else_to_the_credential():
    assert [it.job_user for it in (ANN, TEAM, OWNER)] == ["ann", "team", "owner"]


@pytest.mark.parametrize(
    ("caller", "user", "queue", "may_change", "may_see_command"),
    [
        (ANN, "ann", "vision", True, True),
        (ANN, "bob", "vision", False, False),
        (ANN, "ann-laptop", "vision", False, False),
        (ANN, "ann", "speech", False, False),
        (LEAD, "bob", "vision", True, True),
        (LEAD, "bob", "speech", False, False),
        (TEAM, "bob", "vision", True, False),
        (TEAM, "team", "speech", False, False),
        (Caller("admin", "boss", (), "boss"), "bob", "speech", True, True),
        (Caller("viewer", "ann"), "ann", "vision", False, False),
        (OWNER, "bob", "speech", True, True),
    ],
)
def test_whose_jobs_a_caller_may_change(caller, user, queue, may_change, may_see_command):
    lineage = ["leaf", queue]
    assert (caller.may_change(user, lineage), caller.may_see_command(user, lineage)) == (may_change, may_see_command)


def test_a_refusal_says_whose_job_it_is():
    with pytest.raises(ForbiddenError, match="the job belongs to bob, so ann may not cancel job 'train'"):
        ANN.require_job("bob", ["vision"], "cancel job 'train'")
