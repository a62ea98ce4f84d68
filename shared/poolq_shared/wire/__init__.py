"""The messages that producers and workers store in Redis for each other."""
