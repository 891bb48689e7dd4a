"""The dashboard's pages, and the private routes that feed them."""

from fastapi import APIRouter

from stallwatch_server.api.ui import (
    anatomy,
    compare,
    explain,
    fleet,
    hours,
    output,
    pages,
    run_detail,
    run_list,
    series,
    training,
    viewer,
)

router = APIRouter(include_in_schema=False)
_OF_A_RUN = (run_detail, output, series, training, anatomy)
for module in (run_list, *_OF_A_RUN, compare, fleet, hours, explain, viewer, pages):
    router.include_router(module.router)
