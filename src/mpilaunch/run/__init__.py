"""Running a job: the launch sequence, the signal loop, the watcher and the start-up probe."""
