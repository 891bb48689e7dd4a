from fastapi import routing

from stallwatch_server.app import create_app
from stallwatch_server.settings import Settings


def all_routes(database):
    """(method, path) for whatever the server answers; a websocket's method is WEBSOCKET."""
    app = create_app(Settings(), database, "http://unused")
    app.state.services.writer.close()
    return sorted(
        (method, route.path or route.original_route.path)
        for route in getattr(routing, "iter_route_contexts", list)(app.routes)
        for method in getattr(route, "methods", None) or ["WEBSOCKET"]
    )
