"""The sequence of a launch, and how it falls back when a step fails."""
