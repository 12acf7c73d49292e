"""Text, Markdown, HTML and schemas: everything that is laid out for people or for other tools."""
