"""The JSON API's history route."""

from contextlib import aclosing

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shf.admin.api import create_json_response, get_supervisor
from shf.admin.runtime import DaemonRuntime
from shf.admin.selection import parse_conditions, parse_skip, validate_parameters
from shf.history.format import HistoryRecord
from shf.history.reader import HistoryDisabledError, HistoryQuery, HistoryReader, parse_sequence

PAGE_SIZE = 500
PARAMETERS = frozenset({"subscription", "id", "sequence", "status", "since", "until", "skip"})


def create_history_route(runtime: DaemonRuntime) -> Route:
    async def list_records(request: Request) -> Response:
        subscription = get_supervisor(runtime, request).subscription
        query, skip = _parse_query(request), parse_skip(request)
        try:
            reader = HistoryReader(runtime.brokers[subscription.broker], subscription)
        except HistoryDisabledError as error:
            raise HTTPException(409, str(error)) from None
        records: list[HistoryRecord] = []
        async with aclosing(reader.find_records(query)) as pages:
            async for page in pages:
                records += page[skip:]
                skip = max(0, skip - len(page))
                if len(records) > PAGE_SIZE:
                    break
        attempts = [record.to_summary_dict() for record in records[:PAGE_SIZE]]
        return create_json_response({"attempts": attempts, "more": len(records) > PAGE_SIZE})

    return Route("/api/history", list_records)


def _parse_query(request: Request) -> HistoryQuery:
    validate_parameters(request, PARAMETERS)
    query = request.query_params
    try:
        sequence = parse_sequence(query["sequence"]) if "sequence" in query else None
        return HistoryQuery(id=query.get("id"), sequence=sequence, **parse_conditions(request))
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
