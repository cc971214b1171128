"""Why a job failed, from the job itself or from a log."""
