"""The search for programs on which cupool breaks a bound."""
