"""The back end with one kernel for all steps: region → elements → units → translate → scan.

It matches no patterns. `units` proposes which elements are one unit, and `translate` traces each result back for every
unit of every sequence, so a wrong proposal ends in a refusal and never in a wrong kernel.
"""
