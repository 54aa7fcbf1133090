"""Draft-token proposers that run on the device. The n-gram proposer is in `scheduling`."""
