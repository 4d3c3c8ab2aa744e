"""Times, each beside a peer in the same run."""
