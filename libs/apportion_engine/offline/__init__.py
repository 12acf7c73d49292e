"""Scheduling a cluster file, with no services: loading it into states, and `apportion plan`."""
