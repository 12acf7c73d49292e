"""The audit as the command line and the MCP server get it, and as people read it."""
