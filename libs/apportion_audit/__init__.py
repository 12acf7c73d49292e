"""The fairness audit, and the explanations of a queue and a job.

Every source, be it a cluster file, the live cluster or KAI's exports, becomes a `Survey`. All that follows is pure.
"""
