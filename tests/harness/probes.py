"""Ways to probe a sandbox that several test files share."""

# A cell whose value is how many children it could start. It ends even if the limit fails.
FORK = """
import os, time
children = 0
try:
    while children < 100:
        if os.fork() == 0:
            time.sleep(100)
            os._exit(0)
        children += 1
except BlockingIOError:
    pass
children
"""


def cancel_once_it_prints(session, code, **fields):
    """The result of a job that is stopped after its first output.

    A deadline stops a job in the same way, but on a busy machine it can come before the code has got that far.
    """
    job = session.send(code, stream=True, **fields)
    session.client.event(job, "stdout")
    session.client.send({"op": "cancel", "target": job})
    return session.client.result(job)
