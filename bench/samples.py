"""Real pictures and sentences: what rounding does to a trained model shows only on inputs like its own.

The photographs come with scikit-image: an astronaut and the Hubble deep field (NASA), a rocket (SpaceX), a cat and a
clock (Stefan van der Walt), a coffee cup (Rachel Michetti) and a cameraman (Lav Varshney), all CC0 or in the public
domain, and a motorcycle from the Middlebury 2014 stereo set (Scharstein and others). A model wrote the sentences.
"""

from importlib.resources import files
from itertools import product

import numpy as np

type Samples = list[list[np.ndarray]]  # each is the inputs of one run

COUNT = 32
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PHOTOGRAPHS = (
    *("astronaut.png", "hubble_deep_field.jpg", "rocket.jpg", "chelsea.png"),
    *("clock_motion.png", "coffee.png", "camera.png", "motorcycle_left.png"),
)
_OPENINGS = (
    "The ferry left the harbour an hour late",
    "Nobody in the office could find the spare key",
    "Prices for wheat and barley fell by 4% on Tuesday",
    "My grandmother still bakes rye bread every weekend",
    "The compiler rejected the second loop",
    "A fox crossed the frozen canal at dawn",
    "Two of the patients recovered without any treatment",
    "The orchestra rehearsed the slow movement again",
)
_ENDINGS = (
    ".",
    ", and nobody knows why.",
    ", although the weather had been mild since the middle of March.",
    "; is that really what the report says, or did somebody copy the wrong paragraph from last year's letter?",
)
SENTENCES = [opening + ending for opening, ending in product(_OPENINGS, _ENDINGS)]


def pictures(seed: int = 0, mean=_IMAGENET[0], deviation=_IMAGENET[1]) -> Samples:
    """Square crops of the photographs, at 224 x 224. Another seed gives other crops."""
    from PIL import Image

    rng, crops = np.random.default_rng(seed), []
    for name in _PHOTOGRAPHS * (COUNT // len(_PHOTOGRAPHS)):
        with Image.open(files("skimage.data") / name) as photograph:
            side = int(min(photograph.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(size - side + 1)) for size in photograph.size)
            crop = photograph.convert("RGB").resize((224, 224), box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop) / 255 - mean) / deviation
        crops.append([np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)])
    return crops


def _tokenized(repository: str) -> list[np.ndarray]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    return [np.array([tokenizer.encode(sentence).ids]) for sentence in SENTENCES]


def minilm_sentences() -> Samples:
    return [[ids, np.ones_like(ids), np.zeros_like(ids)] for ids in _tokenized("Xenova/all-MiniLM-L6-v2")]


def smollm_prompts(empty_cache: list[np.ndarray]) -> Samples:
    prompts = _tokenized("HuggingFaceTB/SmolLM2-135M-Instruct")
    return [[ids, np.ones_like(ids), np.arange(ids.size)[None], *empty_cache] for ids in prompts]
