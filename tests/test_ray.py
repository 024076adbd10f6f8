"""On a real Ray instance, which is kept from contacting any other host."""

import json
import os
import signal
import socket
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, oracle

import sardonyx
from examples import digits

os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: use loopback, and ask no outside host for our address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or other tests would starve the workers
}
ray = pytest.importorskip("ray", reason="the `ray` extra is not installed")

from examples import ray_batches  # noqa: E402
from sardonyx.ray import Predictor  # noqa: E402

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def cluster():
    """The folder of its files, with a short path because sockets live there."""
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        # Without this file Ray asks cloud metadata servers where it is, even with its usage statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("HOME", name)
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("SARDONYX_CACHE_DIR", str(folder / "cache"))
        patch.setenv("SARDONYX_DEBUG", "1")
        patch.delenv("SARDONYX_CACHE", raising=False)
        accelerators = {"num_gpus": 0, "resources": {"TPU": 0}}  # finding a TPU would lead to a metadata server too
        try:
            ray.init(
                "local", num_cpus=4, object_store_memory=2**28, include_dashboard=False, _temp_dir=name, **accelerators
            )
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield folder
        finally:
            ray.shutdown()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(digits.model())
    return tmp_path / "model.onnx"


def expected(count):
    return oracle(onnx.load_from_string(digits.model()), {"image": digits.images(count)})[0]


def assert_every_row_once(rows, count):
    rows = sorted(rows, key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(count))
    assert_close(np.stack([row["chances"] for row in rows]), expected(count))


def test_the_batch_example(cluster, path):
    assert_every_row_once(ray_batches.classify(path, 300), 300)


def test_no_row_is_lost_with_a_killed_worker(cluster, path):
    class Doomed(Predictor):
        def __call__(self, batch):
            results = super().__call__(batch)
            if 200 in batch["id"] and not (cluster / "killed").exists():
                (cluster / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return results

    items = [{"id": n, "image": image} for n, image in enumerate(digits.images(400))]
    rows = ray.data.from_items(items, override_num_blocks=10).map_batches(
        Doomed, fn_constructor_args=[path], compute=ray.data.ActorPoolStrategy(size=2), batch_size=16
    )
    assert_every_row_once(rows.take_all(), 400)
    assert (cluster / "killed").exists()


def test_workers_take_their_share_of_threads_and_compile_once(cluster, path):
    @ray.remote
    class Worker(Predictor):
        def threads(self):
            return self.session.get_session_options().intra_op_num_threads

    def compilations():
        logs = cluster.glob("session_latest/logs/worker-*.err")
        return sum(log.read_text().count("compiled variant") for log in logs)

    model = onnx.load_from_string(digits.model())
    model.graph.node[1].op_type = "Tanh"  # a model that no other test has left in the cache
    onnx.save(model, path)
    options = sardonyx.SessionOptions()
    options.add_session_config_entry("sardonyx.cache_keep", "1")  # The model lies in the temporary folder.
    workers = [Worker.options(num_cpus=share).remote(path, options=options) for share in (0.5, 1, 2)]
    assert ray.get([worker.threads.remote() for worker in workers]) == [1, 1, 2]
    before, feed = compilations(), {"image": digits.images(4)}
    for result in ray.get([worker.__call__.remote(feed) for worker in workers]):
        assert_close(result["chances"], oracle(model, feed)[0])
    assert compilations() - before == 1


@pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="Serve's replicas listen on every interface: `make test-ray` runs this where there is only loopback",
)
def test_the_serve_example(cluster, path):
    from ray import serve

    from examples.ray_serve import application

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(body):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/", json.dumps(body).encode()) as response:
            return json.load(response)

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(application({"model": str(path)}))
        for bad, cause in ({"image": [[1]]}, "must have shape"), ({}, "missing"), ([], "JSON object"):
            with pytest.raises(urllib.error.HTTPError, match="400") as caught:
                post(bad)
            assert cause in json.load(caught.value)["error"]
        assert_close(np.array(post({"image": digits.images(3).tolist()})["chances"]), expected(3))
    finally:
        serve.shutdown()


def test_columns_and_options_are_kept(path):
    options = sardonyx.SessionOptions(intra_op_num_threads=3)
    predict = Predictor(path, ["chances"], options)
    assert predict.session.get_session_options().intra_op_num_threads == 3
    assert list(predict({"id": np.arange(2), "image": digits.images(2)})) == ["id", "chances"]
    with pytest.raises(sardonyx.InvalidArgument, match="would replace the columns"):
        predict({"chances": np.arange(2), "image": digits.images(2)})
