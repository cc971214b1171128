"""`mpilaunch -n`: choosing the launcher and the layout, and showing the placement."""
