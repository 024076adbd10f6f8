"""If, Loop, Scan, SequenceMap, sequences and optionals."""

import numpy as np
import onnx
import pytest
from support import assert_close, normal, oracle, session

from sardonyx.errors import InvalidArgument

pytestmark = pytest.mark.usefixtures("guard_pages")


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')


def assert_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind == "f":
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(model, *feeds):
    for optimize in True, False:
        ours = session(model, optimize=optimize)
        for feed in feeds:
            feed = {name: x if isinstance(x, list) else np.asarray(x) for name, x in feed.items()}
            assert_same(ours.run(None, feed), oracle(model, feed))


@pytest.fixture
def compilations(monkeypatch, capsys):
    """How many programs were compiled since it was last called."""
    monkeypatch.setenv("SARDONYX_DEBUG", "1")
    return lambda: capsys.readouterr().err.count("compiled variant")


NESTED = parse("""
    g (float[N] x, int64 n) => (float[N] y, float[T, N] trail) <float half = {0.5}, int64 two = {2}, int64 zero = {0}> {
        bent = Tanh(x)
        y, trail = Loop(n, "", x) <body = outer (int64 i, bool go, float[N] a) => (bool go2, float[N] b, float[N] row) {
            go2 = Identity(go)
            parity = Mod(i, two)
            even = Equal(parity, zero)
            b = If(even) <
                then_branch = t () => (float[N] c) {
                    c = Loop(i, go, a) <body = inner (int64 j, bool on, float[N] d) => (bool on2, float[N] e) {
                        on2 = Identity(on)
                        scaled = Mul(d, half)
                        e = Add(scaled, bent)
                    }>
                },
                else_branch = e () => (float[N] f) { f = Sub(a, x) }>
            row = Identity(a)
        }>
    }""")

GROWING = parse("""
    g (float[2] x, float limit) => (float[N] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[A] a) => (bool more, float[B] b) {
            b = Concat<axis = 0>(a, x)
            total = ReduceSum<keepdims = 0>(b)
            more = Less(total, limit)
        }>
    }""")


def test_nested_bodies_read_outer_values(rng):
    check(NESTED, {"x": normal(rng, 5), "n": 6}, {"x": normal(rng, 19), "n": 1})


def test_bodies_are_compiled_once(rng, compilations):
    ours = session(NESTED)
    ours.run(None, {"x": normal(rng, 5), "n": np.array(7)})
    assert compilations() == 5  # the model, two loops and two branches
    ours.run(None, {"x": normal(rng, 21), "n": np.array(12)})
    assert compilations() == 0


@pytest.mark.parametrize("trips", [0, -3])
def test_no_trips(trips, rng):
    x = normal(rng, 4)
    check(NESTED, {"x": x, "n": trips})
    assert not np.shares_memory(session(NESTED).run(None, {"x": x, "n": np.array(trips)})[0], x)


def test_a_carried_value_grows(compilations):
    x = np.array([1, 2], np.float32)
    [y] = session(GROWING).run(None, {"x": x, "limit": np.array(60, np.float32)})
    np.testing.assert_array_equal(y, np.tile(x, 20))
    assert compilations() == 3  # the model, and the body for the first size and then for any


def test_a_scan_output_must_keep_its_shape():
    model = parse("""
        g (float[1] x, int64 n) => (float[N] y, float[T, N] rows) {
            y, rows = Loop(n, "", x) <body = b (int64 i, bool go, float[A] a) => (bool go, float[B] b, float[B] b) {
                b = Concat<axis = 0>(a, x)
            }>
        }""")
    with pytest.raises(InvalidArgument, match=r"Loop.*changes its shape from \[2\] to \[3\]"):
        session(model).run(None, {"x": np.ones(1, np.float32), "n": np.array(2)})


def test_a_trip_number_of_rank_one():
    model = parse("""
        g (int64[1] n) => (int64[T, 1] y) {
            y = Loop(n, "") <body = b (int64[1] i, bool[1] go) => (bool[1] on, int64[1] j) {
                on = Identity(go)
                j = Mul(i, i)
            }>
        }""")
    check(model, {"n": np.array([4])})


def test_a_sequence_is_carried(rng):
    model = parse("""
        g (float[N, 2] x, int64 n) => (seq(float[A, 2]) parts, int64 count) {
            none = SequenceEmpty()
            parts, last = Loop(n, "", none, x) <body = b (int64 i, bool go, seq(float[A, 2]) s, float[A, 2] a)
                    => (bool on, seq(float[B, 2]) t, float[B, 2] b) <int64 front = {0}> {
                on = Identity(go)
                t = SequenceInsert(s, a, front)
                b = ConcatFromSequence<axis = 0>(t)
            }>
            count = SequenceLength(parts)
        }""")
    check(model, {"x": normal(rng, 3, 2), "n": 4}, {"x": normal(rng, 1, 2), "n": 0})


def test_the_branch_not_taken_cannot_fail(rng):
    model = parse("""
        g (float[N] x, bool c) => (float[] y) <int64[2] square = {2, 2}> {
            y = If(c) <then_branch = t () => (float[] a) { a = Reshape(x, square) },
                       else_branch = e () => (float[] b) { b = Neg(x) }>
        }""")
    check(model, {"x": normal(rng, 3), "c": False}, {"x": normal(rng, 4), "c": True}, {"x": normal(rng, 4), "c": False})
    with pytest.raises(InvalidArgument, match=r"If.*Reshape.*cannot reshape"):
        session(model).run(None, {"x": normal(rng, 3), "c": np.array(True)})


def test_sizes_choose_a_branch(rng):
    model = parse("""
        g (float[N] x) => (float[N] y) <int64 three = {3}> {
            n = Size(x)
            short = Less(n, three)
            y = If(short) <then_branch = t () => (float[N] a) { a = Exp(x) },
                           else_branch = e () => (float[N] b) { b = Neg(x) }>
        }""")
    check(model, *({"x": normal(rng, n)} for n in (2, 3, 1, 9)))


SCAN = parse("""
    g (float[B] s, float[B, T] x, float[T, B] z, float[B] w) => (float[B] last, float[B, T] y, float[T, B] v) {
        last, y, v = Scan<num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
                scan_output_axes = [1, 0], scan_output_directions = [0, 1],
                body = b (float[B] a, float[B] p, float[B] q) => (float[B] b, float[B] c, float[B] d) {
            m = Mul(a, w)
            b = Add(m, p)
            c = Sub(b, q)
            d = Neg(b)
        }>(s, x, z)
    }""")


def scan_inputs(rng, batch, steps):
    return {
        "s": normal(rng, batch),
        "x": normal(rng, batch, steps),
        "z": normal(rng, steps, batch),
        "w": normal(rng, batch),
    }


def test_scan_axes_and_directions(rng):
    check(SCAN, scan_inputs(rng, 3, 5), scan_inputs(rng, 17, 1))


def test_scan_of_nothing(rng):
    feed = scan_inputs(rng, 3, 0)
    last, y, v = session(SCAN).run(None, feed)
    np.testing.assert_array_equal(last, feed["s"])
    assert y.shape[1] == len(v) == 0


def test_scanned_lengths_must_agree(rng):
    with pytest.raises(InvalidArgument, match=r"differ in length: \[4, 5\]"):
        session(SCAN).run(None, scan_inputs(rng, 3, 4) | {"z": normal(rng, 5, 3)})


def test_scan_of_strings():
    model = parse("""
        g (string s, string[T] x) => (string last, string[T] y) {
            last, y = Scan<num_scan_inputs = 1, scan_input_directions = [1],
                    body = b (string a, string p) => (string b, string c) {
                b = StringConcat(a, p)
                c = Identity(b)
            }>(s, x)
        }""")
    check(model, {"s": np.array(">", object), "x": np.array(["a", "bc", "é"], object)})


def test_scan_of_batches_with_lengths(rng):
    text = """
        g (int64[B] n, float[B, 2] s, float[B, T, 2] x) => (float[B, 2] last, float[B, T, 2] y) {
            last, y = Scan<num_scan_inputs = 1, directions = [1],
                    body = b (float[2] a, float[2] p) => (float[2] b, float[2] c) {
                b = Add(a, p)
                c = Neg(b)
            }>(n, s, x)
        }"""
    check(parse(text, opset=8), {"n": np.array([4, 1, 2]), "s": normal(rng, 3, 2), "x": normal(rng, 3, 4, 2)})


def test_sequence_map(rng, compilations):
    model = parse("""
        g (seq(float[N]) xs, seq(float[N]) zs, float[1] k, float[1] m) => (seq(float[N]) ys) {
            ys = SequenceMap<body = b (float[N] x, float[N] z, float[1] f) => (float[N] y) {
                p = Mul(x, f)
                y = Sum(p, z, m)
            }>(xs, zs, k)
        }""")
    xs, zs = ([normal(rng, n) for n in (3, 8, 20)] for _ in range(2))
    ours, scalars = session(model), {"k": normal(rng, 1), "m": normal(rng, 1)}
    expected = [x * scalars["k"] + z + scalars["m"] for x, z in zip(xs, zs, strict=True)]
    assert_same(ours.run(None, {"xs": xs, "zs": zs, **scalars})[0], expected)
    assert compilations() == 2
    assert ours.run(None, {"xs": [], "zs": [], **scalars}) == [[]]
    with pytest.raises(InvalidArgument, match="differ in length"):
        ours.run(None, {"xs": xs, "zs": zs[:2], **scalars})


@pytest.mark.parametrize("split", [2, 9, [1, 0, 4]], ids=str)
def test_split_to_sequence(split, rng):
    shape = "[3]" if isinstance(split, list) else ""
    model = parse(f"g (float[A, B] x, int64{shape} n) => (seq(float) y) {{ y = SplitToSequence<axis = -1>(x, n) }}")
    x = normal(rng, 3, 5)
    ends = np.cumsum(split)[:-1] if shape else range(split, 5, split)
    assert_same(session(model).run(None, {"x": x, "n": np.array(split)})[0], np.split(x, ends, 1))


def test_positions_in_a_sequence(rng):
    model = parse("""
        g (float[N] x, int64 p) => (float y, float[M] z) {
            s = SplitToSequence<keepdims = 0>(x)
            y = SequenceAt(s, p)
            t = SequenceErase(s, p)
            u = SequenceInsert(t, y)
            z = ConcatFromSequence<axis = -1, new_axis = 1>(u)
        }""")
    x = normal(rng, 4)
    check(model, *({"x": x, "p": p} for p in (0, 3, -1, -4)))
    for p in 4, -5:
        with pytest.raises(InvalidArgument, match=f"position {p} is out of range for a sequence of 4"):
            session(model).run(None, {"x": x, "p": np.array(p)})


def test_an_optional_is_empty_in_some_runs(rng):
    model = parse("""
        g (optional(float[2]) x, float[2] z) => (float[2] y) {
            has = OptionalHasElement(x)
            y = If(has) <then_branch = t () => (float[2] a) { e = OptionalGetElement(x)  a = Add(e, z) },
                         else_branch = e () => (float[2] b) { b = Neg(z) }>
        }""")
    ours, x, z = session(model), normal(rng, 2), normal(rng, 2)
    for given, expected in ({"x": x}, x + z), ({"x": None}, -z), ({}, -z), ({"x": z}, z + z):
        assert_close(ours.run(None, {"z": z, **given})[0], expected)


def test_an_optional_is_filled_in_a_loop(rng):
    model = parse("""
        g (float[2] x, int64 n) => (optional(float[2]) y, bool[T] seen) {
            none = Optional<type = float[2]>()
            y, seen = Loop(n, "", none) <body = b (int64 i, bool go, optional(float[2]) a)
                    => (bool go, optional(float[2]) b, bool has) {
                has = OptionalHasElement(a)
                b = Optional(x)
            }>
        }""")
    ours, x = session(model), normal(rng, 2)
    assert_same(ours.run(None, {"x": x, "n": np.array(3)}), [x, np.array([False, True, True])])
    assert_same(ours.run(None, {"x": x, "n": np.array(0)}), [None, np.zeros(0, bool)])


def test_an_empty_optional_has_no_element():
    model = parse("g (optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }")
    with pytest.raises(InvalidArgument, match="the optional is empty"):
        session(model).run(None, {"x": None})


def test_no_trips_give_the_type_and_shape_that_the_body_would():
    model = parse("""
        g (float[3, 2] x, int64 n, bool c) => (rows, places) {
            rows, places = Loop(n, c) <body = b (int64 i, bool go) => (bool on, row, place) {
                on = Identity(go)
                row = Transpose(x)
                place = ArgMax<keepdims = 0>(x)
            }>
        }""")
    x = np.ones((3, 2), np.float32)
    check(model, {"x": x, "n": 0, "c": True}, {"x": x, "n": 2, "c": True}, {"x": x, "n": 2, "c": False})


def test_a_scan_of_no_rows_does_too():
    body = "b (row) => (place) { place = ArgMax<keepdims = 0>(row) }"
    model = parse(f"g (float[N, 3, 2] x) => (y) {{ y = Scan<num_scan_inputs = 1, body = {body}>(x) }}")
    assert_same(session(model).run(None, {"x": np.zeros((0, 3, 2), np.float32)}), [np.zeros((0, 2), np.int64)])


@pytest.mark.parametrize("split", ["int64 s = {1}", "int64[2] s = {1, 1}"])
def test_only_a_scalar_split_of_one_drops_its_axis(split, rng):
    model = parse(f"g (float[2, 3] x) => (y) <{split}> {{ y = SplitToSequence<keepdims = 0>(x, s) }}")
    check(model, {"x": normal(rng, 2, 3)})
