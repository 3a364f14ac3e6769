"""Tensors of the right shape and dtype that a call still cannot use, and what a refused call leaves behind."""

import ctypes
import weakref
from dataclasses import replace

import pytest
import torch

import narrowgauge as ng
from narrowgauge import _rows
from support.calls import unit_call
from support.checks import assert_rows_equal, refused


def ones(device, *shape, dtype=torch.bfloat16):
    return torch.ones(shape, device=device).to(dtype)


def fp8(device, *shape):
    return ng.quantize(ones(device, *shape), ng.PER_ROW)


def writers(device):
    """Each call that writes a float tensor of the caller's, as a function of that tensor, with its shape."""
    layer, a, b = unit_call(device, repeat=2), fp8(device, 2, 128), fp8(device, 1, 128, 128)
    counts, rows = torch.tensor([2] * 4, device=device), torch.tensor([[0], [1]], device=device)
    offsets, x = torch.tensor([0, 2], device=device), layer.x

    def scales(out):
        return ng.QTensor(a.data.clone(), out.float(), ng.PER_ROW)

    return [
        ((2, 128), lambda out: ng.gemm(a, fp8(device, 128, 128), out=out)),
        ((2, 128), lambda out: ng.grouped_gemm(a, b, offsets, out=out)),
        ((1, 2, 128), lambda out: ng.masked_gemm(fp8(device, 1, 2, 128), b, counts[:1], out=out)),
        ((2, 128), lambda out: ng.moe(x, layer.experts, layer.weights, layer.ids, out=out)),
        ((4, 2, 128), lambda out: ng.masked_moe(x.expand(4, 2, 128), layer.experts, counts, out=out)),
        ((2, 64), lambda out: ng.act_and_mul(x, out=out)),
        ((1, 1, 2, 64), lambda out: ng.act_and_mul(x[None, None], out=out)),
        ((2, 1), lambda out: ng.quantize(x, ng.PER_ROW, out=scales(out))),
        ((2, 1), lambda out: ng.quantize(x, ng.PER_ROW, scale=a.scale, out=scales(out))),
        ((2, 128), lambda out: _rows.scatter_rows(x, rows, out)),
        ((2, 128), lambda out: _rows.gather_rows(x, rows, out)),
    ]


def test_an_out_that_requires_a_gradient_is_refused_as_torch_refuses_it(device):
    for shape, write in writers(device):
        out = torch.full(shape, 3.5, device=device, dtype=torch.bfloat16, requires_grad=True) * 2
        with pytest.raises(RuntimeError, match="out requires a gradient"):
            write(out)
        assert (out == 7).all()
        with torch.no_grad():
            write(out)


def test_plans_write_nothing_and_so_take_any_out(device):
    a, out = fp8(device, 128, 128), torch.zeros(128, 128, device=device, requires_grad=True)
    assert ng.plans(ng.gemm, a, a, out=out)
    assert not out.any()


def shrunk(tensor, keep=0, *, transposed=False):
    """A copy that starts inside its storage, of which the fraction `keep` is left."""
    copy = torch.stack([tensor, tensor])[1]
    copy = copy.transpose(0, 1) if transposed else copy
    storage = copy.untyped_storage()
    storage.resize_(int(storage.nbytes() * keep))
    return copy


@pytest.mark.parametrize("keep", [0, 0.9])
def test_freed_storage_is_refused(device, keep):
    x, w, scale = ones(device, 2, 128), fp8(device, 128, 128), torch.ones(1, device=device)
    layer = unit_call(device, repeat=2)
    static = replace(layer.experts, input_scales=(None, shrunk(scale, keep)))
    nibbles, down = ng.quantize_int4(x), layer.experts.down
    stack = ones(device, 2, 2, 2, 128)
    scattered = shrunk(stack, keep, transposed=True)  # so that torch would copy it
    for name, call in [
        ("input_scale", lambda: ng.linear(x, w, input_scale=shrunk(scale, keep))),
        ("x", lambda: ng.linear(shrunk(x[None], keep), w)),
        ("w", lambda: ng.linear(x, replace(w, data=shrunk(w.data, keep)))),
        ("w.scale", lambda: ng.linear(x, replace(w, scale=shrunk(w.scale, keep)))),
        ("bias", lambda: ng.linear(x, w, shrunk(x[0], keep))),
        ("input_scales", lambda: ng.moe(x, static, layer.weights, layer.ids)),
        ("ids", lambda: ng.moe(x, layer.experts, layer.weights, shrunk(layer.ids, keep))),
        ("x", lambda: ng.quantize(shrunk(x, keep), ng.PER_ROW)),
        ("logits", lambda: ng.route(shrunk(x, keep), 2)),
        ("nibbles", lambda: ng.pack_int4(shrunk(nibbles.data, keep), nibbles.scale)),
        ("out", lambda: ng.act_and_mul(x, out=shrunk(x[:, :64], keep))),
        ("add", lambda: ng.linear(stack, w, add=scattered)),
        ("out", lambda: ng.linear(stack, w, out=scattered)),
        ("add", lambda: ng.linear(stack, w, add=shrunk(stack, keep))),
        ("out", lambda: ng.linear(stack, w, out=shrunk(stack, keep))),
        ("x", lambda: ng.linear(scattered, w)),
        ("x", lambda: ng.quantize(scattered, ng.PER_ROW)),
        ("w", lambda: ng.quantize_mxfp4(scattered)),
        ("gate_up", lambda: ng.act_and_mul(scattered)),
        ("out", lambda: ng.act_and_mul(stack.repeat(1, 1, 1, 2), out=scattered)),
        ("data", replace(w, data=shrunk(w.data, keep)).dequantize),
        ("scale", lambda: replace(w, scale=shrunk(w.scale, keep)).to("cpu")),
        (
            "data",
            lambda: replace(layer.experts, down=replace(down, data=shrunk(down.data, keep))).shard(0, 2),
        ),
    ]:
        with refused(name, "storage"):
            call()


def test_dequantize_works_under_vmap_whose_tensors_have_no_storage():
    w = fp8("cpu", 2, 16, 128)
    each = torch.vmap(lambda data, scale: ng.QTensor(data, scale, ng.PER_ROW).dequantize())
    assert torch.equal(each(w.data, w.scale), w.dequantize())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.quantize_per_tensor(x.float(), 1.0, 0, torch.qint8),
    ],
)
def test_sparse_mkldnn_and_qint_tensors_are_refused(convert):
    x, w, layer = convert(torch.ones(2, 128)), fp8("cpu", 128, 128), unit_call("cpu", repeat=2)
    for name, call in [
        ("x", lambda: ng.linear(x, w)),
        ("x", lambda: ng.moe(x, layer.experts, layer.weights, layer.ids)),
        ("x", lambda: ng.quantize(x, ng.PER_ROW)),
        ("gate_up", lambda: ng.act_and_mul(x)),
        ("logits", lambda: ng.route(x, 2)),
        ("out", lambda: ng.gemm(fp8("cpu", 2, 128), w, out=x)),
    ]:
        with refused(name, "torch.strided|qint8"):
            call()


@pytest.mark.parametrize("scheme", ["block", "int4"])
def test_a_wrong_k_is_refused_on_the_meta_device(scheme):
    layer = unit_call("cpu", scheme=scheme)
    experts, routing = layer.experts.to("meta"), (layer.weights.to("meta"), layer.ids.to("meta"))
    w = replace(experts.down, data=experts.down.data[0], scale=experts.down.scale[0])
    for name, call in [
        ("x", lambda x: ng.linear(x, w)),
        ("a", lambda x: ng.gemm(ng.quantize(x, ng.PER_ROW), w)),
        ("x", lambda x: ng.moe(x, experts, *routing, out=x)),
    ]:
        assert call(ones("meta", 1, 128)).shape == (1, 128)
        with refused(name, "64"):
            call(ones("meta", 1, 64))


def test_a_staged_out_may_interleave_with_an_input(device):
    a, b, buffer = fp8(device, 2, 128), fp8(device, 16, 128), torch.zeros(200, device=device)
    out = buffer.as_strided((2, 16), (100, 3))
    ng.gemm(a, b, bias=buffer[50:66].fill_(1), out=out)
    assert_rows_equal(out.round(), 129)
    with refused("out", "overlaps bias"):
        ng.gemm(a, b, bias=buffer[45:61], out=out)


def test_a_bad_call_is_refused_even_if_its_result_would_not_fit(device):
    x = ones(device, 1, 128).expand(2**44, 128)
    with refused("a", "2\\^31"):
        ng.linear(x, fp8(device, 128, 128))


def test_a_refusal_frees_the_arguments_after_the_bad_one(device):
    layer = unit_call(device)
    tensors = [layer.ids.clone(), layer.x.clone()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    with refused("weights", "float64"):
        ng.moe(layer.x, layer.experts, layer.weights.double(), tensors[0], add=tensors[1])
    tensors.clear()
    assert [storage() for storage in storages] == [None, None]


def heap_in_use():
    class Info(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    return mallinfo().fields[7]  # uordblks


def test_plans_leak_nothing():
    a = fp8("cpu", 16, 128)
    options = ng.Options(plan="cpu portable short-passes")
    ng.plans(ng.gemm, a, a, options=options)
    before, calls = heap_in_use(), 2000
    for _ in range(calls):
        ng.plans(ng.gemm, a, a, options=options)
    assert heap_in_use() - before < 16 * calls
