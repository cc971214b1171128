"""Gathering the facts of one launch. Nothing is judged here."""
