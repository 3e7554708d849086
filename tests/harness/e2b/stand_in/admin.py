"""What a test can do to the stand-in itself, under /stand-in/KEY. harness/e2b/server.py is its client."""

from . import api
from .cloud import Account
from .exchange import Refusal


def _describe(sandbox):
    running = [process.config for process in list(sandbox.processes.values()) if not process.end]
    return api.listed(sandbox) | {"request": sandbox.request, "end_at": sandbox.end_at, "processes": running}


def _act(exchange, cloud, key, what):
    account = cloud.accounts[key]
    match exchange.command, what:
        case "GET", "requests":
            return list(account.requests)
        case "DELETE", "requests":
            account.requests.clear()
        case "GET", "faults":
            return account.faults
        case "POST", "faults":
            account.faults.append(exchange.json())
        case "DELETE", "faults":
            account.faults.clear()
        case "GET", "tokens":
            return account.tokens
        case "GET", "sandboxes":
            return [_describe(sandbox) for sandbox in list(account.sandboxes.values())]
        case "POST", "end-streams":
            for sandbox in list(account.sandboxes.values()):
                for process in list(sandbox.processes.values()):
                    process.end_streams(exchange.json())
        case "POST", "shell":
            request = exchange.json()
            code, output = account.sandboxes[request["sandbox"]].vm.shell(request["script"])
            return {"code": code, "output": output.decode(errors="replace")}
        case "DELETE", "account":
            cloud.close_account(key)
        case _:
            raise Refusal(404, "no such route")
    return {}


def serve(exchange, cloud):
    _, _, key, what = exchange.route_path.split("/")
    if (exchange.command, what) == ("PUT", "account"):
        cloud.accounts[key] = Account(exchange.json())
        return exchange.answer(200, {})
    return exchange.answer(200, _act(exchange, cloud, key, what))
