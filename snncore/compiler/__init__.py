"""Rewrites the graphs that Dynamo captures, and replays them. `backend.py` lists the passes."""
