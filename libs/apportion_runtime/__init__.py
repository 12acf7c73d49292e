"""What the services share: the bus, the database, the internal messages and the replica. None of it is public."""
