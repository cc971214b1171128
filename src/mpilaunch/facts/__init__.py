"""Gathering: what the host, the command line and the processes look like. Nothing is judged here."""
