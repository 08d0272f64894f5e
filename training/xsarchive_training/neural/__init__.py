"""Training of neural archives. The entry point is `train.train_archive`."""
