"""`flaky_proxy.py PORT DASHBOARD_PORT`, on loopback. It demands a header, and prints each fault that it makes."""

import http.client
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LARGE_BYTES = 10 << 20
faults_of_polls = ["bad-gateway", "dropped-poll", None]


class Proxy(BaseHTTPRequestHandler):
    def forward(self):
        if self.headers["X-Gate"] != "open":
            return self.send_error(407)
        if (size := int(self.headers["Content-Length"] or 0)) > LARGE_BYTES:
            print("slow-upload", flush=True)
            time.sleep(11)
        if self.path.startswith("/api/jobs/sweep") and "logs" not in self.path and faults_of_polls:
            print(fault := faults_of_polls.pop(), flush=True)
            if fault:
                return self.send_error(502) if fault == "bad-gateway" else None
        dashboard = http.client.HTTPConnection("127.0.0.1", int(sys.argv[2]))
        dashboard.request(self.command, self.path, self.rfile.read(size), dict(self.headers))
        answer = dashboard.getresponse()
        self.send_response(answer.status)
        self.end_headers()
        self.wfile.write(answer.read())

    do_GET = do_POST = do_PUT = forward

    def log_message(self, *_):
        pass


with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Proxy) as server:
    print("listening", flush=True)
    server.serve_forever()
