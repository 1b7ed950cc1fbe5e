"""The machine: its hardware, devices, hosts and signals, and what is tuned for them."""
