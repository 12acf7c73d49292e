"""A whole cluster on this machine: private servers, and the processes that `apportion up` keeps running."""
