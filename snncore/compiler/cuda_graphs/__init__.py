"""Records both passes of a graph as CUDA graphs, and replays them."""
