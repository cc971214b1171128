"""Earlier runs: what each one leaves, and what can be told from that afterwards."""
