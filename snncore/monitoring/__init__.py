"""`snncore.monitor`: firing rates and synaptic operations."""
