"""`apportion simulate`: a cluster file replayed on a virtual clock, once for each of several settings."""
