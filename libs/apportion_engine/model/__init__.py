"""What a shard consists of: queues, nodes, jobs and allocations.

Nothing here decides anything. Start with `state.py`.
"""
