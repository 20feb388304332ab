"""From saved results to tables, plots and changes against a baseline. Nothing here imports torch.

request.py runs the steps: controls (other speedups), cases (what was timed together), caveats, view (what is shown),
baseline, and then tables with formats, or plots with drawing.
"""
