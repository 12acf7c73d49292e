from random import Random

import pytest

from apportion_engine.scoring.prices import remainder_worths


def worths_of(jobs_by_share):
    return remainder_worths(tuple(jobs_by_share.items()), 1000)


def test_without_shares_only_an_idle_device_is_worth_anything():
    assert worths_of({}) == (0,) * 1000 + (1000,)


def test_a_remainder_is_worth_the_shares_that_it_holds():
    worths = worths_of({300: 7})
    assert [worths[left] for left in (299, 300, 599, 600, 899, 900)] == [0, 333, 333, 666, 666, 1000]


@pytest.mark.parametrize(("small_jobs", "small", "large"), [(10, 0, 1000), (1000, 200, 800)])
def test_a_gap_is_worth_something_only_if_gaps_are_scarcer_than_their_fillers(small_jobs, small, large):
    worths = worths_of({800: 100, 200: small_jobs})
    assert (worths[200], worths[800]) == pytest.approx((small, large), abs=15)


def test_a_share_that_pairs_only_with_itself_costs_half_a_device():
    worths = worths_of({470: 100, 650: 50, 320: 20})
    assert [worths[left] for left in (320, 470, 650)] == pytest.approx([0, 500, 1000], abs=15)


@pytest.mark.parametrize("seed", range(12))
def test_more_room_is_never_worth_less_and_one_piece_never_less_than_two(seed):
    random = Random(seed)
    shares = random.sample([1, 2, 999, *range(7, 999, 13)], random.randint(1, 32))
    worths = worths_of({share: random.choice([1, 30, 10**6]) for share in shares})
    assert (len(worths), worths[0], worths[1000]) == (1001, 0, 1000)
    assert list(worths) == sorted(worths)
    assert all(worths[left] + worths[1000 - left] <= 1000 for left in range(1001))
