"""Looks at the ledger for an operator, and changes nothing."""
