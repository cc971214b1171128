"""What mpilaunch stores: job records, the cache, and the marker in a job's environment."""
