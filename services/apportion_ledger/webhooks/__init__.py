"""Sending job events to the queues' webhooks.

The batch that commits an event adds a copy for each webhook that wants it (`machine/webhook_routes.py`). The outbox
takes the copies to a work-queue stream, with a subject for each webhook. A copy leaves that stream only once its
receiver has accepted it. So the stream's content is all the state there is, and a new leader just begins at its start.

posting.py     one HTTP request, and why it failed
sender.py      one webhook's events, in order and with retries
dispatcher.py  a sender for each webhook, clearing up after those that are removed, and what `doctor` is told
"""
