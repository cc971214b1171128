"""Asking a job's other nodes, through what the site already trusts."""
