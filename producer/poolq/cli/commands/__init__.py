"""The subcommands of `poolq`."""
