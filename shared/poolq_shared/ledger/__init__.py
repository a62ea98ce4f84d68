"""The ledger: the record in Redis that gives every accepted job exactly one outcome.

Celery dispatches requests, and the Lua scripts in `lua/` decide what becomes of them.
docs/architecture.md lists the keys.
"""
