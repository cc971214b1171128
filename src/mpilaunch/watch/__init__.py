"""Following a running job: sampling its ranks, judging the samples, and acting on the verdict."""
