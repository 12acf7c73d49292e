"""The smallest file on which a check still fails, for a case of either kind."""

from tests.support.engine import properties as untimed
from tests.support.engine.cluster_files import shrunk_file
from tests.support.timed import properties as timed
from tests.support.timed.timelines import Timeline


def shrunk(check, case):
    if isinstance(case, untimed.Case):
        return shrunk_file(check, [case.cluster], lambda it: untimed.Case(it[0], case.regime, case.seed))
    documents = case.timeline.as_documents()
    return shrunk_file(check, documents, lambda it: timed.Case(Timeline.from_documents(*it), case.regime, case.seed))
