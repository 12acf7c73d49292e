"""The actions, which search for decisions in a session: `allocate`, `evict` and `hold`. The `Scheduler` runs them."""
