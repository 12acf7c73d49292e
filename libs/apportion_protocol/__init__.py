"""The private messages and subjects that the services and the agents use among themselves."""
