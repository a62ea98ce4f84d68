"""Manifests, which list jobs, and reports, which list how they ended."""
