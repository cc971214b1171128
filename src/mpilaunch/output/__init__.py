"""Findings, plans and outcomes as text and as JSON."""
