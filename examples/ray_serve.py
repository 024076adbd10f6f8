"""Serve a model over HTTP with Ray Serve. It needs the `ray` extra.

    serve run examples.ray_serve:application model=/models/model.onnx

POST a JSON object from input names to nested lists. The answer holds the outputs in the same form.
"""

import asyncio

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import sardonyx
from sardonyx.ray import Predictor


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 1})
class Model:
    def __init__(self, model: str) -> None:
        self._predict = Predictor(model)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            feed = await request.json()
            if not isinstance(feed, dict):
                raise ValueError("the body must be a JSON object, from input names to lists")
            outputs = await asyncio.to_thread(self._predict, feed)
            return JSONResponse({name: array.tolist() for name, array in outputs.items() if name not in feed})
        except (sardonyx.InvalidArgument, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)


def application(arguments: dict[str, str]) -> serve.Application:
    return Model.bind(arguments["model"])
