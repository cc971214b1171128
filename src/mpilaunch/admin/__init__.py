"""What administrators run: `doctor`, and the schedulers' hooks with their installation."""
