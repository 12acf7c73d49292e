"""Apportion's contracts and its client.

The public modules are `client`, `cluster`, `clusterfile`, `messages`, `views`, `events` and `errors`. Nothing is
imported here, so that the pure engine can use the contracts without loading a network library.
"""
