"""What training and inference both build from a config: the network and the data."""
