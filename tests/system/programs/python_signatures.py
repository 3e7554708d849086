"""Prints, as JSON, each public name of the sandfleet package, with its parameters or its base classes."""

import inspect
import json

import sandfleet


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed]


found = {}
for name in sandfleet.__all__:
    kind = getattr(sandfleet, name)
    found[name] = {"bases": [base.__name__ for base in kind.__mro__ if not base.__name__.startswith("_")]}
    for member in [*dir(kind), *getattr(kind, "__dataclass_fields__", ())]:
        value = getattr(kind, member, None)
        if not member.startswith("_") or (member == "__init__" and name.endswith("Client")):
            found[f"{name}.{member}"] = {"parameters": parameters(value)} if inspect.isfunction(value) else {}
print(json.dumps(found))
