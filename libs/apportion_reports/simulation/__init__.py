"""The report of `apportion simulate`, as text and as an HTML page."""
