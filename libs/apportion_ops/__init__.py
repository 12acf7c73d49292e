"""Running a cluster: starting its processes and servers, its credentials, and backups."""
