"""Other libraries, each at its best settings. `contenders` yields its ways to run a case."""
