"""The rules of scheduling over time, checked on a shard's log. Replays and the fault simulation both use them.

    history.py      the jobs, attempts and holds that the log has made
    held_room.py    timed holds, backfill and loans
    reserved.py     reservations
    victims.py      what may be stopped at what cost, failing jobs, and damping
    past_usage.py   the sum of what has run
    checker.py      passes each entry to those. Start reading here.

From the log they take only ids, places and times. Requests and bounds come from the cluster file, and
tests/support/checker does the sums.
"""
