"""Reading each kind of input into a `Survey`.

* `source` is the user's choice of input, as the command line and the MCP server pass it on.
* `files` tells cluster files from KAI's exports by their content.
* `live` copies the state of a running cluster from its ledger.
* `kai/` reads KAI Scheduler's objects, metrics and snapshots.
* `engine_states` surveys the engine's states. The others use it whenever jobs and nodes are known.
"""
