"""Runs a command behind a proxy that only writes down what it is asked for."""

import os
import socket
import subprocess
import sys
import threading

notes, *command = sys.argv[1:]
proxy = socket.create_server(("127.0.0.1", 0))


def listen():
    while True:
        with proxy.accept()[0] as client, open(notes, "ab") as file:
            file.write(client.recv(200).splitlines()[0] + b"\n")


open(notes, "w").close()
threading.Thread(target=listen, daemon=True).start()
env = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
env |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
sys.exit(subprocess.run(command, env=env).returncode)
