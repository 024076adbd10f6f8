"""The standard `onnx.backend` interface."""

from collections.abc import Mapping, Sequence
from typing import Any, override

import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from .api.session import InferenceSession
from .errors import InvalidArgument
from .graph.files import as_source
from .session.options import SessionOptions

__all__ = ["SardonyxBackend", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class SardonyxRep(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    @override
    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the graph's order, a dict by name, or one array."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in (*self.session.get_inputs(), *self.session.get_overridable_initializers())]
            if len(values) > len(names):
                raise InvalidArgument(f"the model has {len(names)} inputs, not {len(values)}")
            inputs = dict(zip(names, values, strict=False))
        outputs = namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class SardonyxBackend(Backend):
    @classmethod
    @override
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"

    @classmethod
    @override
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> SardonyxRep:
        """`model` is a `ModelProto`, a path or bytes. Keywords that name session options set them."""
        if not cls.supports_device(device):
            raise InvalidArgument(f"the device {device!r} is not supported")
        options = SessionOptions()
        for name in filter(lambda name: hasattr(options, name), kwargs):
            setattr(options, name, kwargs[name])
        return SardonyxRep(InferenceSession(as_source(model), options))

    @classmethod
    @override
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        sources, results = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(side) if name] for side in (names, node.output)
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, sources, results), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feed)


is_compatible = SardonyxBackend.is_compatible
prepare = SardonyxBackend.prepare
run = run_model = SardonyxBackend.run_model
run_node = SardonyxBackend.run_node
supports_device = SardonyxBackend.supports_device
