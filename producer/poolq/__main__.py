"""`python -m poolq` is the `poolq` command."""

from poolq.cli import main

main()
