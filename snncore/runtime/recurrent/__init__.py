"""Running a step whose output is fed back through a weight."""
