"""What each process is, and how a rank has ended."""
