"""Classify a dataset with Ray Data. It needs the `ray` extra.

python -m examples.digits model.onnx
python -m examples.ray_batches model.onnx
"""

import sys
from pathlib import Path

import ray

from examples import digits
from sardonyx.ray import Predictor


def classify(model: Path, count: int) -> list[dict]:
    items = [{"id": n, "image": image} for n, image in enumerate(digits.images(count))]
    rows = ray.data.from_items(items, override_num_blocks=8)
    return rows.map_batches(
        Predictor,
        fn_constructor_args=[model],  # every node must be able to read it
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,  # for each worker, and so its number of threads
        batch_size=64,
    ).take_all()


if __name__ == "__main__":
    rows = sorted(classify(Path(sys.argv[1]).absolute(), 1000), key=lambda row: row["id"])
    print("classes:", [int(row["chances"].argmax()) for row in rows[:5]])
