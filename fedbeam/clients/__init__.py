"""The clients' side: the device, and the training that it shares with simulation."""
