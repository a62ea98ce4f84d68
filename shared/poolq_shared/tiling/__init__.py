"""Cuts a job that is too large for one request into tiles, and puts their outputs together.

A tile is a box of the output, with the span of the input that its windows reach. Where even one
window is too large, a tile is a piece of that window, and the pieces' partial results are merged.
"""
