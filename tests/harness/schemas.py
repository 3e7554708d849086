"""Holds documents against schemas/."""

import base64
import functools
import json

import jsonschema
import jsonschema_rs
import referencing

from .machine import ROOT


@functools.cache
def _schemas():
    return {path.name: json.loads(path.read_text()) for path in (ROOT / "schemas").glob("*.schema.json")}


@functools.cache
def _validator(name):
    resources = [(file, referencing.Resource.from_contents(schema)) for file, schema in _schemas().items()]
    schema = _schemas()[f"{name}.schema.json"]
    registry = referencing.Registry().with_resources(resources).crawl()
    return jsonschema.validators.validator_for(schema)(schema, registry=registry)


@functools.cache
def _fast_validator(name):
    """Many times faster than jsonschema, which explains a failure better. It never fetches a schema."""
    return jsonschema_rs.validator_for(
        _schemas()[f"{name}.schema.json"], retriever=lambda uri: _schemas()[uri.rpartition("/")[2]]
    )


def fits(name, document):
    """Whether the document fits schemas/NAME.schema.json."""
    try:
        return _fast_validator(name).is_valid(as_json(document))
    except ValueError:  # It takes only what JSON can hold, and only so deep.
        return _validator(name).is_valid(as_json(document))


def as_json(value):
    """What a MessagePack document would be in JSON: binary becomes base64."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


def validate(name, document):
    """Fails unless the document fits schemas/NAME.schema.json."""
    if not fits(name, document):
        error = jsonschema.exceptions.best_match(_validator(name).iter_errors(as_json(document)))
        assert error, f"the validators disagree on this {name}: {document!r:.2000}"
        raise AssertionError(f"{name} breaks its schema at {error.json_path}: {error.message:.500}\n{document!r:.2000}")
