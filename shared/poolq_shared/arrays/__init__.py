"""Element types, boxes, and the arrays of one job."""
