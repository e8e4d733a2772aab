"""Rewrites the graphs that Dynamo captures, and replays them. `pipeline.py` lists the passes."""
