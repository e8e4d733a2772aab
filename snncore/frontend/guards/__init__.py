"""Finds what a step reads from outside its arguments, and notices when that has changed."""
