"""What every task's training shares: the run folder, resuming, the loop and the optimisers."""
