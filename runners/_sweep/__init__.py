"""Many cases: planning them, measuring them in worker processes, saving them and resuming.

`task`, `beacon`, `supervisor`, `journal` and `slurm_job` import no torch, so a Slurm job loads it only in its worker.
"""
