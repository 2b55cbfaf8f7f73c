"""From a request to a plan: the planner, and the tuning that overrides it."""
