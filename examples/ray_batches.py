"""Classify a dataset with Ray Data. It needs the `ray` extra."""

import ray

from examples import digits
from sardonyx.ray import Predictor


def classify(count: int) -> list[dict]:
    items = [{"id": n, "image": image} for n, image in enumerate(digits.images(count))]
    rows = ray.data.from_items(items, override_num_blocks=8)
    return rows.map_batches(
        Predictor,
        fn_constructor_args=[digits.model()],  # or a path that every node can read
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,  # for each worker, and so its number of threads
        batch_size=64,
    ).take_all()


if __name__ == "__main__":
    rows = sorted(classify(1000), key=lambda row: row["id"])
    print("classes:", [int(row["chances"].argmax()) for row in rows[:5]])
