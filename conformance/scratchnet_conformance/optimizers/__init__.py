"""check_optimizer: one update rule against one class of torch.optim."""
