"""Cleaning. The surveys gather proofs, `verdict` judges them, and only `remove` kills or deletes."""
