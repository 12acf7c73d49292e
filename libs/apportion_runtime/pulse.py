# OLD NAME: delete this module.
from apportion_runtime.leader_election import ANSWER_WITHIN_S
from apportion_runtime.leader_election import DEPOSE_AFTER_S as DEPOSE_AFTER_S

_ANSWER_WITHIN_S = ANSWER_WITHIN_S
