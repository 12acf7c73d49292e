"""The private Postgres and NATS servers, which keep their data in the home."""
