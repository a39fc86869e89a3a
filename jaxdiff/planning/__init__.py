"""Whether a run will fit on GPUs that are not here.

XLA compiles for them, and its programs are measured.
"""
