"""Judging: the catalogue of rules, and checks that are pure functions of gathered facts."""
