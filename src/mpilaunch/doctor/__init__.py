"""`mpilaunch doctor`: checking one node, or many."""
