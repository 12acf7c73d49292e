"""`apportion explain`. Both explanations ask the engine, so they cannot drift from what it does.

* `job` says why a job is pending or was stopped.
* `remedies` tries the changes that might start it.
* `queue` turns the engine's trace of a fair-share calculation into steps.
"""
