"""Users' files: where a path leads, and whether a file has changed."""
