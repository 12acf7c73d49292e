"""How the client talks to NATS: the connection, retries, and bodies that are too large for one message."""
