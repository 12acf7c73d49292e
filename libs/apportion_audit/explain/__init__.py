"""`apportion explain`. Both explanations ask the engine, so they cannot drift from what it does.

* `job` says why a job is pending or was stopped.
* `remedies` says what would start it. `own_changes` and `admin_changes` have the candidates, and `trial` tries each.
* `teammates` says whose turn it is, and which cap of `perUser` binds.
* `queue` explains a fair share. `division` turns the engine's trace of one level's calculation into steps.
"""
