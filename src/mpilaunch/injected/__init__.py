"""Files that the job's own Python or shell runs. They import nothing of mpilaunch."""
