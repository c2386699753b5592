"""Take Python's place on a command line, and have the fork server run the command. Uses only the standard library.

Usage: client.py SOCKET ARGUMENT...
"""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getcwd()]).encode() + b"\n")
    sys.exit(int(server.recv(16) or 1))
