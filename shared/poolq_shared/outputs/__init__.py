"""Output files: their resume records, and outputs in the making."""
