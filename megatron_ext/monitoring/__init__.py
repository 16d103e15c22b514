"""Reports how a run is going: metrics, progress, speed and wandb."""
