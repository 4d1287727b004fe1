"""Writes small ONNX files by their field numbers, so that the tests need no package."""

import struct

FLOAT, INT64, FLOAT16 = 1, 7, 10


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def repeated(number, values):
    return b"".join(field(number, value) for value in values)


def node(name, op, inputs, output):
    return repeated(1, inputs) + field(2, output) + field(3, name) + field(4, op)


def tensor_value(name, shape, kind=FLOAT):
    dims = [field(1 if isinstance(size, int) else 2, size) for size in shape]
    return field(1, name) + field(2, field(1, field(1, kind) + field(2, repeated(1, dims))))


def floats(values):
    return struct.pack(f"<{len(values)}f", *values)


def weight(name, shape, values=None, location=None):
    """The values are in the model, or else at the start of the file at `location`."""
    head = repeated(1, shape) + field(2, FLOAT) + field(8, name)
    if location is None:
        return head + field(9, floats(values))
    return head + field(13, field(1, "location") + field(2, location)) + field(14, 1)


def constant(name, shape, values):
    value = field(1, "value") + field(5, weight(name, shape, values))
    return node(name, "Constant", [], name) + field(5, value)


def write_model(path, nodes, weights, shape, output_shape=None, input_type=FLOAT):
    """A model from x to y, which by default has the same shape."""
    graph = repeated(1, nodes) + repeated(5, weights)
    graph += field(11, tensor_value("x", shape, input_type))
    graph += field(12, tensor_value("y", output_shape or shape))
    path.write_bytes(field(1, 8) + field(7, graph) + field(8, field(2, 18)))
    return path


def write_scaling_model(folder):
    """y = x * w, for rows of one number. w starts at 1."""
    nodes = [node("scale", "Mul", ["x", "w"], "y")]
    return write_model(folder / "scale.onnx", nodes, [weight("w", [1], [1])], ["batch", 1])


def write_mixed_model(folder):
    """y = x * w * narrow, where w is float32 and `narrow` is float16. Both start at 1."""
    narrow = field(1, 1) + field(2, FLOAT16) + field(8, "narrow") + field(9, struct.pack("<e", 1))
    to_float = field(5, field(1, "to") + field(3, FLOAT) + field(20, 2))
    nodes = [
        node("widen", "Cast", ["narrow"], "wide") + to_float,
        node("scale", "Mul", ["x", "w"], "scaled"),
        node("again", "Mul", ["scaled", "wide"], "y"),
    ]
    return write_model(folder / "mixed.onnx", nodes, [weight("w", [1], [1]), narrow], ["batch", 1])


def write_external_model(folder):
    """y = x @ w, where w is the identity and lies in model.data. `spare` is unused."""
    (folder / "model.data").write_bytes(floats([1, 0, 0, 1]))
    weights = [weight("w", [2, 2], location="model.data"), weight("spare", [2], [5, 6])]
    nodes = [node("product", "MatMul", ["x", "w"], "y")]
    return write_model(folder / "model.onnx", nodes, weights, ["batch", "seq", 2])
