# OLD NAME: delete this module.
