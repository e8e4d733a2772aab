"""What a rewritten graph calls: the fused block, norms, pools and products."""
