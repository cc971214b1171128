"""The programs of `doctor --drill`. Each takes the name of a fault, or `describe`.

They print lines that begin with "drill:". A comment such as "stuck: rank 1" marks a line at which that rank may be
found, and doctor/drill.py reads those.
"""
