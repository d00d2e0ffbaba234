"""The rendezvous: how the ranks of a new group find each other and their shared memory."""
