"""Descriptions of the contracts for other tools: JSON Schema and AsyncAPI."""
