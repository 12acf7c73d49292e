"""What a shard consists of: queues, nodes, jobs and allocations, and the changes that its log is made of.

Nothing here decides anything. Start with `state.py`.
"""
