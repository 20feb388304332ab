"""From the step that Dynamo traced to a scan that is split by dependence. Nothing here runs a sequence."""
