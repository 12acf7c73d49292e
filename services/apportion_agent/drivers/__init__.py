"""Running jobs: as processes, in containers, or simulated."""
