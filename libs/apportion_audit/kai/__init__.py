"""Reading a KAI Scheduler cluster from what it exports. docs/kai.md has the rules."""
