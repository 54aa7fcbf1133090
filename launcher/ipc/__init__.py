"""Start child processes and exchange messages with them."""
