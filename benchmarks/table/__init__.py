"""Every speed target beside the peers and the planner's predictions, in one command."""
