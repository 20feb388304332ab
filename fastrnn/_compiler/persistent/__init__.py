"""The back end with one kernel for all steps: region → elements → units → translate → scan."""
