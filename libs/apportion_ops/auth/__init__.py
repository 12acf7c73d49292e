"""Who may connect, and how: stored credentials, the users of NATS, and TLS certificates."""
