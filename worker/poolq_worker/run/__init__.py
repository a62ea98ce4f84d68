"""Runs one request: claim, load, pool, store, commit."""
