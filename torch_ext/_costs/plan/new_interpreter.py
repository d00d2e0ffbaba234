"""The script of a rank server that cannot be forked. It takes the descriptors of its work and its caller."""

import pickle
import socket
import sys

if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as work:
        sys.path = pickle.load(work)
        from torch_ext._costs.plan.processes import exit_after, serve

        exit_after(lambda: serve(socket.socket(fileno=int(sys.argv[2])), pickle.load(work)))
