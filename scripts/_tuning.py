"""The peers' autotuning."""

# With these variables, a process neither reads nor writes the tilings that fla and Triton keep on disk.
TUNING_ANEW = {"FLA_CACHE_RESULTS": "0", "TRITON_CACHE_AUTOTUNING": "0"}
