"""A pretend job, whose collectives are answered locally and which leaves the real one as it was."""
