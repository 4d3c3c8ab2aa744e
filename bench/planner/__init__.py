"""The static planner's figures."""
