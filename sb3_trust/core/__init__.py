"""The algorithms' bases: collection, replay, masks and checks of hyperparameters."""
