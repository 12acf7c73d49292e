"""What the actions search with. It belongs to one state, and is kept from round to round."""

from typing import NamedTuple

from apportion_engine.actions.search_budget import Rests
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.sieve import Sieve


class Tools(NamedTuple):
    scorer: Scorer
    sieve: Sieve
    limits: SearchLimits
    rests: Rests
