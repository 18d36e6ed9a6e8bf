"""Arrays whose value is not determined by their buffer are rejected, and writes increment PyTorch's version counter."""

import ctypes

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match
from texpr.codegen.host.python_entry import get_capsule_pointer

X = tx.placeholder((32,), name="X")
Y = X + 1
TARGETS = ["host", "davinci", "pim"]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def kernels():
    return {target: tx.build(Y, [X], target) for target in TARGETS}


@pytest.fixture(scope="module")
def listing_paths(kernels, tmp_path_factory):
    directory = tmp_path_factory.mktemp("listings")
    paths = {"davinci": directory / "add.cce", "pim": directory / "add.json"}
    for target, path in paths.items():
        kernels[target].export(path)
    return paths


@pytest.fixture
def assert_array_rejected(kernels, listing_paths):
    """Return a function that passes `value` to every entry point that takes an array."""
    x, increment_values = np.ones(32, "float32"), tx.jit(lambda x: x + 1)

    def check_entry_points(value, message_pattern):
        calls = [lambda: tx.evaluate(Y, {X: value}), lambda: tx.tune(Y, [X], arrays=[value])]
        for kernel in (*kernels.values(), increment_values):
            calls += [lambda kernel=kernel: kernel(value), lambda kernel=kernel: kernel(x, out=value)]
        calls += [lambda kernel=kernel: kernel.profile(value) for kernel in kernels.values()]
        for path in listing_paths.values():
            calls += [lambda path=path: tx.emulate(path, [value, x]), lambda path=path: tx.emulate(path, [x, value])]
        for call in calls:
            with pytest.raises(tx.ArgumentError, match=message_pattern):
                call()

    return check_entry_points


def test_masked_array_is_rejected(assert_array_rejected):
    assert_array_rejected(np.ma.masked_greater(np.arange(32, dtype="float32"), 5), "masked array")


def test_masked_pim_weights_are_rejected(tmp_path):
    A = tx.placeholder((2, 8))
    tx.build(A @ np.ones((8, 4), "float32"), [A], "pim").export(tmp_path / "dense.json")
    with np.load(tmp_path / "dense.weights.npz") as archive:
        weights = {name: np.ma.masked_equal(array, 1) for name, array in archive.items()}
    arrays = [np.ones((2, 8), "float32"), np.zeros((2, 4), "float32")]
    with pytest.raises(tx.ArgumentError, match=r"the weight .* is a masked array"):
        tx.emulate(tmp_path / "dense.json", arrays, weights=weights)


class NullDataExporter:
    def __dlpack__(self, **options):
        capsule = np.ones(32, "float32").__dlpack__()
        ctypes.c_void_p.from_address(get_capsule_pointer(capsule, b"dltensor")).value = None
        return capsule


def test_dlpack_tensor_with_null_data_is_rejected(assert_array_rejected):
    assert_array_rejected(NullDataExporter(), "data pointer is null")


def create_fake_tensor(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode().from_tensor(torch.ones(64))


def create_resized_tensor(torch, byte_count):
    tensor = torch.ones(64)[32:]
    tensor.untyped_storage().resize_(byte_count)
    return tensor


INVALID_TENSORS = {
    "zero": (lambda torch: torch._efficientzerotensor(32), "no storage"),
    "zero_view": (lambda torch: torch._efficientzerotensor(64)[32:], "no storage"),
    "fake": (lambda torch: create_fake_tensor(torch)[:32], "FakeTensor"),
    "fake_view": (lambda torch: create_fake_tensor(torch)[32:], "FakeTensor"),
    "meta": (lambda torch: torch.ones(32, device="meta"), "meta"),
    "negative_view": (lambda torch: torch.ones(32, dtype=torch.complex64).conj().imag, "resolve_neg"),
    "conjugate_view": (lambda torch: torch.ones(32, dtype=torch.complex64).conj(), "conjugate"),
    "masked": (lambda torch: torch.masked.masked_tensor(torch.ones(32), torch.arange(32) > 5), "MaskedTensor"),
    "functional": (lambda torch: torch._to_functional_tensor(torch.ones(32)), "no storage"),
    "freed": (lambda torch: create_resized_tensor(torch, 0), "no storage"),
    "truncated": (lambda torch: create_resized_tensor(torch, 252), "no storage"),
    "sparse": (lambda torch: torch.ones(32).to_sparse(), "layout"),
    "nested": (lambda torch: torch.nested.nested_tensor([torch.ones(32)]), "cannot be read"),
    "uninitialized": (lambda torch: torch.nn.UninitializedBuffer(), "uninitialized"),
    "requires_grad": (lambda torch: torch.ones(32, requires_grad=True), "requires gradients"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of .* is in prototype stage")
@pytest.mark.parametrize("case_name", INVALID_TENSORS)
def test_torch_tensor_without_plain_storage_is_rejected(case_name, torch, assert_array_rejected):
    create_tensor, message_pattern = INVALID_TENSORS[case_name]
    assert_array_rejected(create_tensor(torch), message_pattern)


@pytest.mark.parametrize("transform", ["vmap", "functionalize", "grad"])
def test_functorch_wrapper_is_rejected(transform, torch, assert_array_rejected):
    def check_argument(tensor):
        assert_array_rejected(tensor.detach(), "cannot be read")
        return tensor.sum()

    getattr(torch.func, transform)(check_argument)(torch.ones((2, 32) if transform == "vmap" else 32))


def test_dual_tensor_is_rejected(torch, assert_array_rejected):
    with torch.autograd.forward_ad.dual_level():
        assert_array_rejected(torch.autograd.forward_ad.make_dual(torch.ones(32), torch.ones(32)), "tangent")


def test_torch_tensors_with_plain_storage_are_read(torch, kernels):
    class TensorSubclass(torch.Tensor):
        pass

    values = torch.arange(64.0)
    with torch.inference_mode():
        inference_tensor = values[:32] * 2
    views = [values[32:], values[1::2], values[63].expand(32), values[:32].as_subclass(TensorSubclass)]
    for tensor in (*views, inference_tensor, torch.nn.Parameter(values[:32], requires_grad=False)):
        assert kernels["host"](tensor).tolist() == [value + 1 for value in tensor.tolist()]
    assert tx.jit(lambda x: x + 1)(torch.ones(0, 3)).shape == (0, 3)
    assert tx.jit(lambda x: x + 1)(torch.tensor(2, dtype=torch.bfloat16)) == 3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("use_jit", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_autograd_detects_write_through_out(target, use_jit, stride, torch, kernels):
    kernel = tx.jit(lambda x: x + 1, target=target) if use_jit else kernels[target]
    x, weight = torch.ones(32), torch.zeros(32 * stride, requires_grad=True)
    loss = (weight * weight).sum()
    kernel(x, out=weight.detach()[::stride])
    assert weight[::stride].tolist() == [2] * 32 and x._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_every_output_version_is_incremented_unless_call_is_rejected(torch):
    kernel, outputs = tx.build([Y, X * 2], [X]), [torch.zeros(32), torch.zeros(32)]
    with pytest.raises(tx.ArgumentError):
        kernel(torch.ones(32), out=[outputs[0], torch.zeros(31)])
    assert outputs[0]._version == 0
    kernel(torch.ones(32), out=outputs)
    assert all(tensor._version > 0 for tensor in outputs)


@pytest.mark.parametrize("target", ["davinci", "pim"])
def test_emulate_increments_version_of_written_tensor_only(target, torch, listing_paths):
    x, y = torch.ones(32), torch.zeros(32)
    tx.emulate(listing_paths[target], [x, y])
    assert_arrays_match(y.numpy(), np.full(32, 2, "float32"))
    assert x._version == 0 and y._version > 0
