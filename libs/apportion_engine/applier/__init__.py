"""The one way from decisions and events to changes of a state. The ledger, `plan` and `simulate` all use it."""
