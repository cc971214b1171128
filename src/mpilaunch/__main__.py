from mpilaunch.cli import main

main()
