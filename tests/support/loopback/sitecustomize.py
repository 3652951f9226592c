"""Ends a test's process before it binds, looks up or contacts anything but loopback."""

import os
import sys
import traceback


def _guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        if not isinstance(arguments[1], tuple):  # A Unix socket.
            return
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", "::1"):
        print(f"Left loopback: {event} {host!r}", *traceback.format_stack(), file=sys.stderr, flush=True)
        os._exit(97)


sys.addaudithook(_guard)
