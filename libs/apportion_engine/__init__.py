"""Every scheduling decision. Pure: no I/O and no clock. Not public; `apportion plan` is its interface."""
