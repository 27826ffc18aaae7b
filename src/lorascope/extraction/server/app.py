"""Serves a defended victim over the Open Inference Protocol and Hugging Face's classification APIs."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from torch import Tensor

from lorascope.errors import LorascopeError, summarise_error
from lorascope.extraction.defences.base import MIN_CALIBRATION_IMAGES
from lorascope.extraction.monitor import QueryStream, StreamMonitor
from lorascope.extraction.server.access_control import AccessControl
from lorascope.extraction.server.admission import BodyBudget
from lorascope.extraction.server.batching import Batcher, PixelBudget
from lorascope.extraction.server.quotas import Quotas
from lorascope.extraction.server.requests import (
    MAX_RETAINED_PIXELS,
    parse_classification,
    parse_inference,
    parse_text_classification,
    parse_text_inference,
)
from lorascope.extraction.server.telemetry import Telemetry, TelemetryMiddleware
from lorascope.extraction.victim import Victim
from lorascope.settings import ServerConfig


def create_app(
    victim: Victim, keys: Sequence[str], config: ServerConfig, counts: Counter[str], metrics_token: str | None = None
) -> FastAPI:
    """Return the application, which monitors each key's queries if `victim` has enough calibration inputs.

    It updates `counts` under the field names of `ServeRecord`, and lists flagged keys in `app.state.flagged_clients`.
    """
    streams: Mapping[str, QueryStream] = {}
    if len(victim.calibration) >= MIN_CALIBRATION_IMAGES:
        monitor = StreamMonitor(victim)
        victim = monitor.victim
        streams = monitor.streams
    is_text = victim.modality == "text"
    telemetry = Telemetry(config.access_log, streams)
    access_control = AccessControl(keys, metrics_token)
    quotas = Quotas(config)
    body_budget = BodyBudget(config.max_megabytes)
    batcher = Batcher(victim.predict, config.batch_size)
    pixel_budget = PixelBudget(4 * MAX_RETAINED_PIXELS)

    @asynccontextmanager
    async def run_batcher(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.run_worker())
        yield
        worker.cancel()
        quotas.close()
        telemetry.close()

    app = FastAPI(lifespan=run_batcher, openapi_url=None)
    app.add_middleware(TelemetryMiddleware, telemetry=telemetry)
    app.state.flagged_clients = telemetry.flagged_clients

    @app.exception_handler(HTTPException)
    async def handle_error(_: Request, error: HTTPException) -> JSONResponse:
        counts["refused"] += 1
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    async def handle_request[Extra](
        request: Request, parse: Callable[[bytes], tuple[list[Any], Extra]]
    ) -> tuple[Tensor, Extra]:
        client = access_control.authenticate_request(request)
        request.state.client = client

        def parse_or_reject(body: bytes) -> tuple[list[Any], Extra]:
            try:
                return parse(body)
            except ValidationError as error:
                detail = error.errors()[0]
                location = ".".join(map(str, detail["loc"])) or "The request"
                raise HTTPException(400, f"{location}: {detail['msg']}.") from None
            except (ValueError, LorascopeError) as error:
                raise HTTPException(400, f"{summarise_error(error)}.") from None

        async with (
            body_budget.read_body(request, client) as body,
            pixel_budget.decode_request(parse_or_reject, body) as (inputs, extra),
        ):
            usage = quotas.consume_quota(client, len(inputs), is_flagged=client in telemetry.flagged_clients)
            probabilities = await batcher.predict(inputs, client)
        request.state.image_count = len(inputs)
        telemetry.record_prediction(client, len(inputs))
        # Checked again, or large and concurrent requests would be answered before the flag took effect.
        quotas.check_usage(usage, is_flagged=client in telemetry.flagged_clients)
        counts.update(requests=1, pictures=len(inputs))
        return probabilities, extra

    async def check_model_name(name: str) -> None:
        if name != config.name:
            raise HTTPException(404, "There is no model of that name.")

    @app.get("/health")
    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    @app.get("/v2/models/{name}/ready", dependencies=[Depends(check_model_name)])
    async def get_health() -> Any:
        return {"live": True, "ready": True}

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        access_control.authenticate_metrics_request(request)
        return Response(generate_latest(telemetry.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v2")
    async def get_server_metadata() -> Any:
        return {"name": "lorascope", "version": version("lorascope"), "extensions": []}

    @app.get("/v2/models/{name}", dependencies=[Depends(check_model_name)])
    async def get_model_metadata(request: Request) -> Any:
        request.state.client = access_control.authenticate_request(request)
        inputs = [{"name": victim.modality, "datatype": "BYTES", "shape": [-1]}]
        return {"name": config.name, "platform": "lorascope", "inputs": inputs, "outputs": describe_outputs(-1)}

    def describe_outputs(image_count: int) -> list[dict[str, Any]]:
        return [
            {"name": "probabilities", "datatype": "FP32", "shape": [image_count, len(victim.classes)]},
            {"name": "labels", "datatype": "BYTES", "shape": [len(victim.classes)]},
        ]

    @app.post("/v2/models/{name}/infer", dependencies=[Depends(check_model_name)])
    async def handle_inference(request: Request) -> JSONResponse:
        probabilities, request_id = await handle_request(request, parse_text_inference if is_text else parse_inference)
        scores, labels = describe_outputs(len(probabilities))
        outputs = [scores | {"data": probabilities.flatten().tolist()}, labels | {"data": victim.classes}]
        return JSONResponse(
            {"model_name": config.name, "outputs": outputs} | ({"id": request_id} if request_id else {})
        )

    @app.post("/")
    @app.post("/models/{name}", dependencies=[Depends(check_model_name)])
    async def handle_classification(request: Request) -> JSONResponse:
        parse = parse_text_classification if is_text else parse_classification
        (row,), top_k = await handle_request(request, parse)
        top = [index for index in row.argsort(descending=True)[:top_k].tolist() if row[index] > 0]
        return JSONResponse([{"label": victim.classes[index], "score": float(row[index])} for index in top])

    return app
