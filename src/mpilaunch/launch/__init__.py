"""The sequence of a launch: inspect, plan, check the start-up, prepare, run, clean."""
