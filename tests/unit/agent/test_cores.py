import random

import pytest

from apportion_agent.drivers.cores import Cores


@pytest.mark.parametrize("seed", range(100))
def test_any_jobs_that_fit_the_offer_get_threads_that_nobody_else_owns(seed):
    rng = random.Random(seed)
    cpu = rng.randrange(1, 33) * 250
    pool = rng.randrange(cpu // 1000 + 1) * 1000
    cores, jobs = Cores(list(range(8)), cpu, pool), {}
    cores.assign(0, 100, pooled=True)
    for number in range(1, 60):
        if jobs and rng.random() < 0.4:
            cores.release(gone := rng.choice(list(jobs)))
            del jobs[gone]
        elif (asked := rng.choice([100, 250, 1000, 1500, 2000])) + sum(it for it, _ in jobs.values()) <= cpu - pool:
            jobs[number] = asked, cores.assign(number, asked, pooled=False)
        for job, (asked, own) in jobs.items():
            others = [other for other in (*jobs, *[0] * bool(pool)) if other != job]
            assert len(own) == asked // 1000
            assert 1000 * len(cores.threads_of(job)) >= asked
            assert all(set(own).isdisjoint(cores.threads_of(other)) for other in others)
            assert not pool or set(cores.threads_of(job)).isdisjoint(cores.threads_of(0))


def test_part_of_a_machine_is_offered_from_its_last_cores():
    cores = Cores([0, 4, 1, 5, 2, 6, 3, 7], 6000, 2000)
    assert (sorted(cores.assign(1, 2000, pooled=False)), cores.assign(2, 500, pooled=True)) == ([3, 7], [])
    assert cores.threads_of(2) == [1, 5]
