"""resource-registry: the nodes, their offers and their leases."""
