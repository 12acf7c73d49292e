"""The MCP server, which offers the audit as tools to AI agents."""
