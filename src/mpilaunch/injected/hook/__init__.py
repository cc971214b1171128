"""A directory of its own, since all that is in it is on the job's sys.path for a moment."""
