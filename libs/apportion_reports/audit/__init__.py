"""The audit and the explanations, as people read them.

`text`, `markdown` and `page` (HTML) are the three forms. `layout` has the columns and headings that they share, and
`flows` the geometry of the page's diagram. The sentences of the findings come from `apportion_audit`.
"""
