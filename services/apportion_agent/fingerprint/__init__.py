"""Finding out what this machine has, and how healthy it is."""
