"""The vocabulary that producers and workers both speak. Private: import `poolq` instead."""

VERSION = "0.1.0"
