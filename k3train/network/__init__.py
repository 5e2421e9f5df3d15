"""The sockets of a job: which address they use, and who may connect to them."""
