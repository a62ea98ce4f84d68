"""From a job's arguments to its plan, and the running of one tile."""
