"""Usage over time, and metrics."""
