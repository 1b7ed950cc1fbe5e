"""What makes the step fast on an NVIDIA GPU. Results change only by rounding."""
