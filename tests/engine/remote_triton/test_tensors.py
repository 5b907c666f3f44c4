"""The codec agrees with tritonclient's own serialisers, and refuses bad tensors by name."""

import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from engine.remote_triton.tensors import DATATYPES, TensorError, from_bytes, from_json, to_bytes, to_json

SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=3)


def tensors(datatype, *, for_json=False):
    """Arrays as tritonclient wants them."""
    from tritonclient.utils import triton_to_np_dtype

    if datatype == "BYTES":
        elements = st.text(max_size=5).map(str.encode) if for_json else st.binary(max_size=5)
        return arrays.arrays(object, SHAPES, elements=elements)
    if datatype == "BF16":
        return arrays.arrays("u2", SHAPES).map(lambda bits: bits.view(triton_to_np_dtype("BF16")))
    finite = {"allow_nan": False, "allow_infinity": False} if for_json and "FP" in datatype else {}
    return arrays.arrays(DATATYPES[datatype], SHAPES, elements=finite)


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(ours, theirs.astype(ours.dtype))


@pytest.mark.parametrize("datatype", DATATYPES)
@settings(max_examples=15)
@given(data=st.data())
def test_raw_bytes_round_trip_through_tritonclient(datatype, data):
    from tritonclient import grpc

    theirs = data.draw(tensors(datatype))
    sent = grpc.InferInput("x", theirs.shape, datatype).set_data_from_numpy(theirs)._get_content()
    ours = from_bytes("x", datatype, theirs.shape, sent)
    assert ours.dtype == DATATYPES[datatype]
    assert_same(ours, theirs)

    response = grpc.service_pb2.ModelInferResponse(raw_output_contents=[to_bytes("x", datatype, ours)])
    response.outputs.add(name="x", datatype=datatype, shape=ours.shape)
    assert_same(ours, grpc.InferResult(response).as_numpy("x"))


@pytest.mark.parametrize("datatype", [name for name in DATATYPES if name != "BF16"])  # it sends BF16 raw only
@settings(max_examples=10)
@given(data=st.data())
def test_json_round_trips_through_tritonclient(datatype, data):
    from tritonclient import http

    theirs = data.draw(tensors(datatype, for_json=True))
    given_ = http.InferInput("x", theirs.shape, datatype).set_data_from_numpy(theirs, binary_data=False)
    sent = json.loads(json.dumps(given_._get_tensor()))
    ours = from_json("x", datatype, sent["shape"], sent["data"])
    assert_same(ours, theirs)
    assert_same(from_json("x", datatype, sent["shape"], theirs.tolist()), theirs)
    assert to_json("x", datatype, ours) == sent["data"]


@given(st.floats(-(2.0**127), 2.0**127, width=32) | st.sampled_from([1 + 2**-8, 1 + 3 * 2**-8]))
def test_bf16_rounds_as_tritonclient_does(value):
    from tritonclient.utils import triton_to_np_dtype

    exact = np.array([value], np.float32)
    nearest = exact.astype(triton_to_np_dtype("BF16"))
    assert to_bytes("x", "BF16", exact) == nearest.tobytes()
    assert to_json("x", "BF16", from_json("x", "BF16", [1], [value])) == [float(nearest[0])]


def test_arrays_are_converted_in_row_order():
    assert to_bytes("x", "INT16", np.array([[1, 2], [3, 4]], ">i8").T) == b"\1\0\3\0\2\0\4\0"
    assert to_bytes("x", "BYTES", np.array(["é", ""])) == b"\2\0\0\0\xc3\xa9\0\0\0\0"
    assert from_json("x", "INT8", [], [7]).shape == ()


@pytest.mark.parametrize(
    ("function", "arguments", "complaint"),
    [
        (from_bytes, ("FP8", [1], b"0"), "datatype 'FP8'"),
        (from_bytes, (["FP32"], [1], b"0"), "datatype"),
        (from_bytes, ("INT32", [2], b"1234"), "4 bytes, but INT32 of shape .2. takes 8"),
        (from_bytes, ("BF16", [1], b"1234"), "takes 2"),
        (from_bytes, ("BOOL", [1], b"\2"), "0 or 1"),
        (from_bytes, ("INT8", [-1], b"1"), "in its shape"),
        (from_bytes, ("INT8", [True], b"1"), "in its shape"),
        (from_bytes, ("INT8", None, b"1"), "as its shape"),
        (from_bytes, ("INT8", [1] * 33, b"1"), "at most 32"),
        (from_bytes, ("INT8", [2**62, 2**62, 0], b""), "too large"),
        (from_bytes, ("FP64", [2**40], b""), "has 0 bytes"),
        (from_bytes, ("BYTES", [2**28], b"\0" * 8), "too few"),
        (from_bytes, ("BYTES", [1], b"\xff\xff\xff\xffa"), "inside BYTES element 0"),
        (from_bytes, ("BYTES", [2], b"\2\0\0\0abcd"), "inside BYTES element 1"),
        (from_bytes, ("BYTES", [1], b"\1\0\0\0ab"), "1 bytes left over"),
        (from_json, ("INT8", [1], 1), "a list as its data"),
        (from_json, ("INT8", [2**28], [1]), "has 1 elements"),
        (from_json, ("INT8", [2, 2], [[1, 2, 3], [4]]), "nested"),
        (from_json, ("INT8", [2], [1, [2]]), "element 1"),
        (from_json, ("INT8", [1], [128]), "range of INT8"),
        (from_json, ("UINT64", [1], [-1]), "range of UINT64"),
        (from_json, ("INT32", [1], [1.5]), "integers"),
        (from_json, ("INT32", [1], [True]), "integers"),
        (from_json, ("FP32", [1], ["1"]), "numbers"),
        (from_json, ("FP16", [1], [1e6]), "range of FP16"),
        (from_json, ("BF16", [1], [3.4e38]), "range of BF16"),
        (from_json, ("FP64", [1], [10**400]), "range of FP64"),
        (from_json, ("BOOL", [1], [1]), "true or false"),
        (from_json, ("BYTES", [1], [None]), "strings"),
        (from_json, ("BYTES", [1], ["\ud800"]), "surrogate"),
        (to_bytes, ("INT32", np.array([2**31])), "range of INT32"),
        (to_json, ("BYTES", np.array([b"\xff"], object)), "not UTF-8"),
        (to_json, ("FP32", np.array([np.nan])), "NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_cheaply(function, arguments, complaint):
    tracemalloc.start()
    try:
        with pytest.raises(TensorError, match=f"^Tensor 'pixels' .*{complaint}") as failure:
            function("pixels", *arguments)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert pickle.loads(pickle.dumps(failure.value)).name == "pixels"


def test_the_codec_needs_no_grpc():
    check = "import sys, engine.remote_triton.tensors\n"
    check += "sys.exit(bool({'grpc', 'tritonclient'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)
