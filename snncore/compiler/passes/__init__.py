"""What a layer does for `snncore.monitor`: it measures on its device, and never waits."""
