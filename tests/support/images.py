"""A tiny random Idefics3, pictures to show it, and transformers as the oracle."""

import base64
import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from kvrelay.protocol.images import Tile, digest_of
from kvrelay.tokenizer import load_processor
from tests.support.models import VOCAB_SIZE, byte_level_tokenizer
from tests.support.server import GREEDY

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_SIDE, TILE_TOKENS = 40, 25  # longer than a page, and no multiple of one
# Like the templates of Idefics3's checkpoints, it reads only content that is a list of parts.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(seed=0, size=(90, 70)):
    """Blocks of colour, which survive resizing and JPEG."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    file = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(file).decode()


def chat_body(*turns, **fields):
    """Each turn is a list of texts, pictures and ready parts. The user has the first."""

    def part(each):
        if isinstance(each, Image.Image):
            return {"type": "image_url", "image_url": {"url": data_url(each)}}
        return {"type": "text", "text": each} if isinstance(each, str) else each

    return {"messages": _messages(turns, part), "max_tokens": 8} | GREEDY | fields


def _messages(turns, part):
    return [
        {"role": ("user", "assistant")[index % 2], "content": [*map(part, turn)]}
        for index, turn in enumerate(turns)
    ]


class Shown(NamedTuple):
    """A prompt as transformers' processor makes it."""

    tokens: list[int]
    images: tuple
    pixel_values: torch.Tensor


class ImageOracle:
    def __init__(self, model):
        self.folder = model
        self.processor = load_processor(Path(model))
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        )
        self.model.generation_config.eos_token_id = None
        self.image_token = self.model.config.image_token_id

    def show(self, text, *pictures):
        inputs = self.processor(text=text, images=[[*pictures]], return_tensors="pt")
        tokens, length = inputs["input_ids"][0].tolist(), self.processor.image_seq_len
        marks = "".join("x" if token == self.image_token else "." for token in tokens)
        places = (match.span() for match in re.finditer("x" * length, marks))
        images = []
        for each in pictures:
            raw = self.processor.image_processor([[each]], do_rescale=False, do_normalize=False)
            tiles = [tile.astype(np.uint8).tobytes() for tile in raw["pixel_values"][0]]
            images.append(tuple(Tile(*next(places), digest_of(tile), tile) for tile in tiles))
        return Shown(tokens, tuple(images), inputs["pixel_values"])

    def chat(self, *turns):
        def part(each):
            return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}

        messages = _messages(turns, part)
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.show(text, *(x for turn in turns for x in turn if not isinstance(x, str)))

    def greedy(self, shown, count, **settings):
        """Runs past the end-of-turn token, as `ignore_eos` does."""
        ids = torch.tensor([shown.tokens])
        settings |= {"pixel_values": shown.pixel_values} if shown.images else {}
        out = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            **settings,
        )
        return out[0, len(shown.tokens) :].tolist()

    @torch.inference_mode()
    def prompt_logprobs(self, shown):
        """Of each token but the first."""
        ids = torch.tensor([shown.tokens])
        logits = self.model(input_ids=ids, pixel_values=shown.pixel_values).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def tiny_idefics(folder):
    """An image of any size becomes 2 tiles or 4, and one more of the whole."""
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = None
    grid = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<global-img>", *grid], special_tokens=True)
    cutter = Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * TILE_SIDE},
        max_image_size={"longest_edge": TILE_SIDE},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    )
    processor = transformers.Idefics3Processor(cutter, tokenizer, TILE_TOKENS, TEMPLATE)
    shape = {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": VOCAB_SIZE + 16, "hidden_size": 64, "max_position_embeddings": 1024}
    config = transformers.Idefics3Config(
        text_config=shape | text | {"model_type": "llama", "eos_token_id": 1, "pad_token_id": 1},
        vision_config=shape | {"hidden_size": 32, "image_size": TILE_SIDE, "patch_size": 4},
        scale_factor=2,
        image_token_id=processor.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(mean=float("norm" in name and "weight" in name), std=0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return ImageOracle(str(folder))
