"""The implementation of ONNX's standard back-end interface, `onnx.backend.base`."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from texpr.codegen.backend import Target, resolve_target
from texpr.driver.signature import Array, convert_to_array
from texpr.errors import ArgumentError
from texpr.onnx.errors import UnsupportedError
from texpr.onnx.loader import load_graph
from texpr.onnx.model import Model


class PreparedModel(base.BackendRep):
    """A validated model, as returned by `Backend.prepare`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._create_outputs = base.namedtupledict("Outputs", model.outputs)

    def run(self, inputs: object, **kwargs: object) -> tuple[Array, ...]:
        """Run the model, and return a tuple of outputs that can also be indexed by output name.

        `inputs` is a sequence of arrays in the model's input order, a mapping from input names to arrays, or a single
        array. `kwargs` is ignored.
        """
        if isinstance(inputs, Mapping):
            return self._create_outputs(*self.model(**inputs))
        return self._create_outputs(*self.model(*(inputs if isinstance(inputs, Sequence) else [inputs])))


class Backend(base.Backend):
    """An ONNX back end that runs models on `target`. A subclass or the keyword argument `target` may override it."""

    # `Any` in the method signatures comes from `onnx.backend.base.Backend`, which leaves those arguments untyped.

    target: str | Target = "host"

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether `device` is `"CPU"`, the only supported device. The accelerators are emulated on the CPU."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: object) -> bool:
        """Return whether `device` and all operators and types of `model` are supported. `kwargs` is ignored."""
        try:
            load_graph(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Validate `model`, and return an object whose `run` method executes it.

        `device` must be `"CPU"`. The keyword argument `target` overrides the class attribute `target`.
        """
        if not cls.supports_device(device):
            raise ArgumentError(f'unsupported device {device!r}; use "CPU", and select an accelerator with target=')
        target = resolve_target(kwargs.get("target", cls.target))
        return PreparedModel(Model(load_graph(model), target, database=None, progress=False))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        """Run the single `node`, and return a tuple of its outputs.

        `inputs` is a sequence of arrays in the node's input order, or a mapping from input names to arrays. The keyword
        argument `opset_version` defaults to the newest opset of the installed onnx package. `device` and `target` are
        as in `prepare`, and `outputs_info` is ignored.
        """
        input_names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping) and len(inputs) != len(input_names):
            raise ArgumentError(
                f"inputs must have {len(input_names)} arrays ({', '.join(input_names)}), got {len(inputs)}"
            )
        named_inputs = inputs.items() if isinstance(inputs, Mapping) else zip(input_names, inputs)
        arrays = {name: convert_to_array(value, f"the input {name!r}") for name, value in named_inputs}
        element_types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
        input_infos = [
            helper.make_tensor_value_info(name, element_type, None) for name, element_type in element_types.items()
        ]
        output_infos = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", input_infos, output_infos), opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)
