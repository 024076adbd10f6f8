import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument

pytestmark = pytest.mark.usefixtures("guard_pages")


def check(nodes, feeds, weights=None, tolerance=1e-5, **options):
    model = make_model(nodes, feeds[0], weights, free=True, **options)
    compiled = session(model)
    for inputs in feeds:
        assert_close(compiled.run(None, inputs)[0], oracle(model, inputs)[0], tolerance)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(rng, mode, padding, align_corners):
    shapes = [((2, 3, 6, 7), (2, 5, 19, 2)), ((1, 20, 2, 9), (1, 3, 2, 2)), ((1, 2, 3, 3), (1, 0, 2, 2))]
    feeds = [{"x": normal(rng, *image), "grid": 1.5 * normal(rng, *grid)} for image, grid in shapes]
    check([node("GridSample", "x grid", mode=mode, padding_mode=padding, align_corners=align_corners)], feeds)


@pytest.mark.parametrize(("space", "mode"), [((5,), "cubic"), ((3, 4, 2), "cubic"), ((2, 3, 2, 3), "linear")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_grid_sample_of_any_rank(rng, space, mode, dtype):
    inputs = {"x": normal(rng, 1, 2, *space).astype(dtype), "grid": normal(rng, 1, *[2] * len(space), len(space)) / 2}
    model = make_model([node("GridSample", "x grid", mode=mode)], inputs)
    assert_close(session(model).run(None, inputs)[0], ReferenceEvaluator(model).run(None, inputs)[0])


def test_grid_sample_of_other_types():
    grid = np.float32([-1, -0.25, 1, 3]).reshape(1, 4, 1)
    for x, mode, expected in [
        (np.uint8([0, 10, 255]), "linear", [0, 7, 255, 0]),
        (np.int64([1, 2, 2**60 + 1]), "nearest", [1, 2, 2**60 + 1, 0]),
        (np.array(["a", "b", "c"], object), "nearest", ["a", "b", "c", ""]),
    ]:
        [y] = run([node("GridSample", "x grid", mode=mode, align_corners=1)], {"x": x[None, None], "grid": grid})
        assert (y.dtype, y.ravel().tolist()) == (x.dtype, expected)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_wild_grid_stays_inside(rng, padding):
    grid = rng.choice(np.float32([np.nan, np.inf, -np.inf, 1e30, -3e9, 0]), (1, 6, 20, 2))
    nodes = [node("GridSample", "x grid", mode="bicubic", padding_mode=padding, align_corners=1)]
    assert np.isfinite(run(nodes, {"x": normal(rng, 1, 2, 1, 5), "grid": grid}, opset=16)[0]).all()


def test_zero_padding_ignores_an_infinite_edge():
    inputs = {"x": np.float32([[[np.inf, 1, np.nan]]]), "grid": np.float32([[[-4], [0], [4]]])}
    assert run([node("GridSample", "x grid")], inputs)[0].ravel().tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("image", "grid", "message"),
    [((2, 1, 3, 3), (1, 2, 2, 2), "does not fit"), ((1, 1, 0, 3), (1, 2, 2, 2), "no pixels")],
)
def test_grid_sample_errors(rng, image, grid, message):
    with pytest.raises(InvalidArgument, match=message):
        run([node("GridSample", "x grid")], {"x": normal(rng, *image), "grid": normal(rng, *grid)})


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(rng, align_corners):
    sizes = [(2, 3, 4, 21), (1, 1, 1, 2), (2, 1, 3, 4, 5)]
    for size in sizes:
        inputs = {"theta": normal(rng, size[0], len(size) - 2, len(size) - 1), "size": np.array(size)}
        check([node("AffineGrid", "theta size", align_corners=align_corners)], [inputs])


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (1, 2), (2, 3)])
def test_deform_conv(rng, group, offset_group):
    def feed(batch, height, width):
        output = (height + 1) // 2, width - 1
        return {
            "x": normal(rng, batch, 18, height, width),
            "offset": 2 * normal(rng, batch, offset_group * 12, *output),
            "mask": normal(rng, batch, offset_group * 6, *output),
        }

    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    nodes = [node("DeformConv", "x w offset b mask", group=group, offset_group=offset_group, **window)]
    weights = {"w": normal(rng, 4, 18 // group, 3, 2), "b": normal(rng, 4)}
    check(nodes, [feed(2, 5, 6), feed(1, 8, 20)], weights, opset=22)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_without_offsets_is_conv(rng, rank):
    inputs = {"x": normal(rng, 1, 2, *[4] * rank), "w": normal(rng, 3, 2, *[2] * rank)}
    offset = {"offset": np.zeros((1, 2**rank * rank, *[3] * rank), np.float32)}
    assert_close(run([node("DeformConv", "x w offset")], inputs, offset)[0], run([node("Conv", "x w")], inputs)[0])


def boxes(rng, count, reach):
    corners = rng.uniform(-reach / 4, reach, (count, 2, 2)).astype(np.float32)
    return np.sort(corners, axis=1).reshape(count, 4)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(rng, mode, sampling_ratio, opset):
    feeds = [
        {"x": normal(rng, 2, 18, 9, 7), "rois": boxes(rng, count, reach), "images": rng.integers(0, 2, count)}
        for count, reach in [(6, 20), (9, 60), (0, 1), (3, 4)]
    ]
    feeds[0]["rois"][:2] = [[3, 3, 3, 3], [9, 9, 2, 2]]
    feeds[1]["rois"][0] = [-301, -207, 355, 421]
    attributes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": sampling_ratio}
    check([node("RoiAlign", "x rois images", mode=mode, **attributes)], feeds, opset=opset)


def test_max_roi_pool(rng):
    feeds = [
        {
            "x": normal(rng, 2, 18, 9, 7),
            "rois": np.float32(np.c_[rng.integers(0, 2, count), boxes(rng, count, reach).round()]),
        }
        for count, reach in [(8, 20), (5, 60)]
    ]
    check([node("MaxRoiPool", "x rois", pooled_shape=[3, 2], spatial_scale=0.5)], feeds, tolerance=0)


def test_wild_regions_stay_inside(rng):
    rois = rng.choice(np.float32([np.nan, np.inf, -np.inf, 1e30, -3e9, 0]), (30, 4))
    inputs = {"x": normal(rng, 1, 2, 4, 4), "rois": rois, "rows": np.float32(np.c_[np.zeros(30), rois])}
    nodes = [node("RoiAlign", "x rois images"), node("MaxRoiPool", "x rows", "z", pooled_shape=[1, 1])]
    results = run(nodes, inputs, {"images": np.zeros(30, np.int64)}, outputs=("y", "z"))
    assert [y.shape for y in results] == [(30, 2, 1, 1)] * 2


@pytest.mark.parametrize(("batch", "image"), [(2, -1), (2, 2), (1, 1)])
def test_a_region_names_an_image_that_exists(rng, batch, image):
    inputs = {"x": normal(rng, batch, 1, 4, 4), "rois": np.float32([[0, 0, 2, 2]]), "images": np.array([image])}
    with pytest.raises(InvalidArgument, match="batch index"):
        run([node("RoiAlign", "x rois images")], inputs)
