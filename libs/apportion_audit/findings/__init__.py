"""The audit's findings, each worked out from a survey."""
