"""Finding a job's other nodes, and calling them."""
