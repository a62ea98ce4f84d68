"""The way out: outcomes are read, and their tensors become arrays, files and stacks."""
