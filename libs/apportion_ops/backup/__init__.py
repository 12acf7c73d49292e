"""Backing up the database, and restoring it."""
