"""Running the job: exec, the signal loop, the resource monitor, the clean-up daemon and teardown."""
