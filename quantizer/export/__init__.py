"""Select the names and the shapes of a model's files, and write them."""
