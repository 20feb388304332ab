"""Many cases. `cases` and `plan` make tasks, and `run` gives them to `supervisor`'s workers or to `slurm`'s jobs.

`task`, `supervisor` and `slurm` import no torch, so a Slurm job loads it only in its worker.
"""
