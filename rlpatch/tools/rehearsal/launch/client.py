"""Takes Python's place on a command line, and has the fork server run the command. Standard library only.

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
