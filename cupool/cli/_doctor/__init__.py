"""`cupool doctor`: what this machine can do, and which backend suits it."""
