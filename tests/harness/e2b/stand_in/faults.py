"""Faults that a test plants on an account.

A fault is a map. `on` is a pattern searched in "METHOD /path?query", and `having` one searched in the body. It lets
`skip` matching requests pass and then hits `times` of them (default 1; -1 for all). What it does:

  delay_s               waits first
  status, body, headers answers so and does nothing else. `body` defaults to the API's error form
  port_not_open         answers with the proxy's 502 for a live sandbox whose envd does not listen
  lose_answer           does the work, then closes the connection
  late_s                closes the connection, and does the work that much later
  split                 sends a stream in chunks of that many bytes
  end, after_bytes      ends a stream in one of the ways of end_stream(): at once, or in place of the first output past
                        that many bytes
"""

import socket
import time

from .exchange import Hangup, Refusal


def apply(exchange, account):
    exchange.fault = fault = account.take_fault(f"{exchange.command} {exchange.path}", exchange.body)
    time.sleep(fault.get("delay_s", 0))
    if "status" in fault:
        raise Refusal(fault["status"], "injected fault", fault.get("body"), fault.get("headers"))
    if fault.get("port_not_open"):
        message = "The sandbox is running but port is not open"
        sandbox_id = exchange.headers["E2b-Sandbox-Id"]
        raise Refusal(502, body={"sandboxId": sandbox_id, "message": message, "port": 49983, "code": 502})
    if "late_s" in fault:
        exchange.connection.shutdown(socket.SHUT_RDWR)
        time.sleep(fault["late_s"])


def end_stream(exchange, how):
    if how == "error_frame":
        exchange.end_stream({"error": {"code": "unavailable", "message": "injected fault"}})
    elif how == "stop":
        exchange.end_stream()
    elif how == "mid_frame":
        exchange.send_chunks(b'\0\0\0\0\x40{"event":{"da')
        raise Hangup
    elif how == "garbage":
        exchange.send_chunks(b"<html>Bad gateway</html>")
        exchange.end_stream()
    elif how == "silence":
        while not exchange.client_left():
            time.sleep(0.1)
        raise Hangup
    else:
        assert how == "cut", how
        raise Hangup
