"""Planning: pure functions from facts and a profile to changes and findings."""
