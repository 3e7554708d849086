"""An account on a real E2B service, for a run that asks for one. Its sandboxes cost money."""

import os


def live_account(namespace):
    """None unless SFTEST_E2B_LIVE_KEY is set. E2B_API_KEY alone never sends a test there."""
    key = os.environ.get("SFTEST_E2B_LIVE_KEY")
    return LiveAccount(key, namespace) if key else None


class LiveAccount:
    """Has what the stand-in's accounts have, short of faults and records. It sees only the namespace's sandboxes."""

    def __init__(self, key, namespace):
        self.key, self._namespace = key, namespace
        self.template = os.environ.get("SFTEST_E2B_LIVE_TEMPLATE") or "base"
        domain = os.environ.get("SFTEST_E2B_LIVE_DOMAIN") or "e2b.app"
        url = os.environ.get("SFTEST_E2B_LIVE_URL")
        self.environment = {"E2B_API_KEY": key, "E2B_DOMAIN": domain, "E2B_API_URL": url, "E2B_SANDBOX_URL": url}
        # Stated in full, or the SDK would take the stand-in's address from the shell.
        self._options = {"api_key": key, "api_url": url or f"https://api.{domain}", "debug": False}

    def sandboxes(self):
        import e2b

        found = []
        pages = e2b.Sandbox.list(e2b.SandboxQuery(metadata={"sandfleet_namespace": self._namespace}), **self._options)
        while pages.has_next:
            found += [{"sandboxID": item.sandbox_id, "metadata": item.metadata} for item in pages.next_items()]
        return found

    def kill_sandboxes(self):
        import e2b

        for sandbox in self.sandboxes():
            e2b.Sandbox.kill(sandbox["sandboxID"], **self._options)

    close = kill_sandboxes
