"""A frozen backbone as a stage before training: images become arrays, once."""
