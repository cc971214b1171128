"""Looking at the command, its programs and the node before a launch."""
