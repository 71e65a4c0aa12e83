"""`eightfold demo`, and the network and images that it ships."""
