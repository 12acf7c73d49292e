"""What follows from a shard's nodes, however full they are: capacity, labels, and where a shape could run.

A change to one node updates that node's row, and only the shapes for which it makes a difference.

    matches.py       which nodes suit a request's labels
    node_table.py    the nodes as rows, and their kinds of hardware
    request_rows.py  requests as rows, resolved on many kinds at once
    fit.py           all that about one shape
    layout.py        the table of those, which the rest of the engine asks
"""

from apportion_engine.model.layout.fit import DEDICATED, POOLED, Cost, Fit
from apportion_engine.model.layout.layout import Layout
from apportion_engine.model.layout.matches import EXCLUDED
from apportion_engine.model.layout.reserved import OPEN, Access, ClassNodes, Fences

__all__ = ["DEDICATED", "EXCLUDED", "OPEN", "POOLED", "Access", "ClassNodes", "Cost", "Fences", "Fit", "Layout"]
