"""The way in: arguments become prepared jobs, then packs, then requests in the ledger."""
