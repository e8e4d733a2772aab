"""`Stream`: a model for whole sequences, captured and rewritten to take one step at a time."""
