"""A job's capture from start to finish: the ways in, step boundaries, and the files' completion."""
