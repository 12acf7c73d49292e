"""The two modes of `apportion demo`: a short story, and an endless load for the dashboards."""
