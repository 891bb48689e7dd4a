"""Prints the OpenAPI schemas of all replies, private ones and pushes too, for `make types`."""

import inspect
import json
from typing import Any, get_args

import msgspec
from fastapi import APIRouter, Response
from fastapi.openapi.utils import get_openapi
from fastapi.routing import iter_route_contexts

from stallwatch._core import wire
from stallwatch._core.columns import Column
from stallwatch._core.findings import Cause, Kind
from stallwatch_server.api import actions, hours, traces, ui, undelivered

# OpenAPI knows neither hidden routes nor websockets, so each reply gets a plain route here.
shown = APIRouter()
modules = (ui, actions, undelivered, traces, hours)
routes = [route for module in modules for route in module.router.routes]
for at, route in enumerate(iter_route_contexts(routes)):
    reply = inspect.signature(route.original_route.endpoint, eval_str=True).return_annotation
    if not (inspect.isclass(reply) and issubclass(reply, Response)):
        shown.add_api_route(f"/{at}", lambda: None, response_model=reply)

schemas = get_openapi(title="Dashboard", version="0", routes=shown.routes)["components"]["schemas"]
schemas |= msgspec.json.schema_components([wire.Thread], ref_template="#/$defs/{name}")[1]
evidence = {"tsType": 'import("./evidence.d.ts").Evidence'}
for name in ("Finding", "RunFinding"):
    schemas[name]["properties"]["evidence"] = evidence


def simplified(schema: dict[str, Any]) -> dict[str, Any]:
    # As plain strings, so that a new column, kind or cause leaves the dashboard's files alone.
    if set(schema.get("enum", ())) in [set(get_args(words)) for words in (Column, Kind, Cause)]:
        return {"type": "string"}
    # Each title would become a type of its own, and each limit on a length a union of tuples.
    noise = ("title", "maxItems", "description")
    return {k: v for k, v in schema.items() if k not in noise or isinstance(v, dict)}


text = json.dumps({"$defs": schemas, "anyOf": [{"$ref": f"#/$defs/{name}"} for name in schemas]})
document = json.loads(text.replace("#/components/schemas/", "#/$defs/"), object_hook=simplified)
print(json.dumps({"title": "Reply", **document}))
