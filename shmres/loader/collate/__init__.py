"""From samples to a batch, for loaders that have no collate_fn of torch's."""
