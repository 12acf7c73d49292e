"""Where a survey comes from: files, a Prometheus server, or the live cluster."""
