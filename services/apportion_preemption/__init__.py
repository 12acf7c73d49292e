"""preemption: proposes what to stop or move for a job that does not fit."""
