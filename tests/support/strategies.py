"""The settings that every Hypothesis test uses, and a strategy that lets Hypothesis drive the random generators."""

import tempfile
from pathlib import Path

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.internal.conjecture import engine

from tests.support.sweep import IS_LONG_RUN, seeds

set_hypothesis_home_dir(Path(tempfile.gettempdir()) / "apportion-hypothesis")  # Its caches stay out of the tree.
engine.MAX_SHRINKING_SECONDS = 20  # The default is longer than pytest's time-out, which would hide the failure.


def examples(default):
    """Run a `@given` test on this many examples, the same ones every time.

    With PROPERTY_SEEDS it runs as many as that range is long, and the start of the range is its seed.
    """
    chosen = seeds(default)
    settings = hypothesis.settings(
        max_examples=len(chosen),
        derandomize=not IS_LONG_RUN,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: settings(hypothesis.seed(chosen.start)(test) if IS_LONG_RUN else test)


@st.composite
def generated(draw, generate):
    """What `generate(random)` returns when Hypothesis makes its choices, and can therefore shrink them."""
    return generate(_DrawnRandom(draw))


class _DrawnRandom:
    """The methods of `random.Random` that the generators use.

    With `st.randoms()`, `random()` favours 0 and shrinks towards it. The generators ask `random() < probability`, so
    that would turn every feature on. Here it is close to uniform, and shrinks towards 1, which turns them off.
    """

    def __init__(self, draw):
        self._draw = draw

    def randrange(self, stop):
        return self._draw(st.integers(0, stop - 1))

    def random(self):
        return (99.5 - self.randrange(100)) / 100

    def randint(self, low, high):
        return low + self.randrange(high - low + 1)

    def choice(self, options):
        return options[self.randrange(len(options))]

    def shuffle(self, items):
        items[:] = [items[n] for n in self._draw(st.permutations(range(len(items))))]
