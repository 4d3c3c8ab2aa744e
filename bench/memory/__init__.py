"""Memory and driver work on traces and programs, counted by the simulator."""
