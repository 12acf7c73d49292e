"""The report of `apportion simulate`.

`text` is the table and `page` the HTML page. `layout` has the rows, columns and remarks that they share.
"""
