"""One front end for each framework. Each imports a model in the caller's process, and ends at the `linalg` stage."""
