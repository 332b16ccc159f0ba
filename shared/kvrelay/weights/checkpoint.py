"""Where tensors come from: safetensors files, or a seeded generator."""

import hashlib
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.config.model import read_json
from kvrelay.errors import StartupError

Part = tuple[slice, ...]


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def load(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Returns that part of the named tensor, on the target device and in the target dtype."""

    def identity(self) -> str:
        """Tells these weights from any others."""


def load_part(weights: Weights, name: str, *shape: int, part: Part) -> Tensor:
    """A source that is never sharded need not know of parts."""
    if all(len(range(size)[cut]) == size for size, cut in zip(shape, part, strict=False)):
        return weights.load(name, *shape)
    return weights.load(name, *shape, part=part)


def load_matrix(weights: Weights, name: str, *shape: int, part: Part) -> tuple[Tensor, torch.dtype]:
    """Returns the part and the model's dtype, to which a 16-bit file's part is not yet widened.

    A back end may hold it in 16 bits, and a float32 copy would double the time that loading takes.
    """
    if not isinstance(weights, Checkpoint):
        tensor = load_part(weights, name, *shape, part=part)
        return tensor, tensor.dtype
    tensor = weights.plain(name, shape)[part]
    is_exact = torch.promote_types(tensor.dtype, weights.dtype) == weights.dtype
    return tensor.to(weights.device, tensor.dtype if is_exact else weights.dtype), weights.dtype


class Checkpoint:
    """`model.safetensors`, or the shards that its index lists."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.folder, self.device, self.dtype = folder, device, dtype
        self._views: dict[str, Callable[[], Tensor]] = {}
        index = folder / "model.safetensors.index.json"
        files = ["model.safetensors"]
        if index.exists() and not (folder / files[0]).exists():
            files = sorted(set(read_json(index).get("weight_map", {}).values()))
        self._files, self._file_of = [folder / file for file in files], {}
        for file in files:
            try:
                shard = safe_open(folder / file, framework="pt")
            except FileNotFoundError as error:
                raise StartupError(
                    f"{folder / file} is missing; only safetensors weights are loaded "
                    "(--load-format dummy runs with random ones)"
                ) from error
            except (OSError, SafetensorError) as error:
                raise StartupError(
                    f"cannot read {folder / file}, which may be cut short or a Git LFS pointer: "
                    f"{error}"
                ) from error
            self._file_of.update(dict.fromkeys(shard.keys(), shard))

    def __contains__(self, name: str) -> bool:
        return name in self._file_of or name in self._views

    def names(self) -> list[str]:
        return list(self._file_of)

    def add_view(self, name: str, source: str, view: Callable[[Tensor], Tensor]) -> None:
        """Offers a view of a tensor under another name, if that tensor is here."""
        if source in self:
            self._views[name] = lambda: view(self._tensor(source))

    def peek(self, name: str) -> Tensor | None:
        """Returns a tensor as the file has it, mapped and not read."""
        return self._tensor(name) if name in self else None

    def load(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        # It is always a copy, since a view would keep the whole file mapped.
        return self.plain(name, shape)[part].to(self.device, self.dtype, copy=True)

    def plain(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns an unquantized tensor as the file has it, mapped and not read."""
        tensor = self._tensor(name)
        if tensor.shape != shape or not self.is_plain(name):
            raise _unexpected(name, tensor, f"unquantized {list(shape)}")
        return tensor

    def is_plain(self, name: str) -> bool:
        dtype = self._tensor(name).dtype if name in self else None
        return dtype is not None and dtype.is_floating_point and dtype.itemsize >= 2

    def stored(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """The tensor as the file has it, mapped and not read. Dimensions of 1 may be left out."""
        tensor = self._tensor(name)
        if tensor.dtype not in dtypes or tensor.squeeze().shape != tuple(n for n in shape if n > 1):
            raise _unexpected(name, tensor, f"{dtypes[0]} {list(shape)}")
        return tensor.view(shape)

    def _tensor(self, name: str) -> Tensor:
        if name not in self:
            raise StartupError(f"the checkpoint has no tensor {name}")
        if name in self._views:
            return self._views[name]()
        tensor: Tensor = self._file_of[name].get_tensor(name)
        return tensor

    def identity(self) -> str:
        """Hashes every byte of the files. XXH3 is about as fast as reading them."""
        with ThreadPoolExecutor() as threads:
            return hashlib.sha256(b"".join(threads.map(_file_digest, self._files))).hexdigest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def _unexpected(name: str, tensor: Tensor, expected: str) -> StartupError:
    return StartupError(
        f"tensor {name} is {tensor.dtype} {list(tensor.shape)}, "
        f"but config.json calls for {expected}"
    )


class RandomWeights:
    """Each tensor is seeded by its name, so that every worker makes the same model."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def __contains__(self, name: str) -> bool:
        return False

    def load(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)[part]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=0.02, generator=generator)[part]

    def identity(self) -> str:
        return f"dummy on {self._device.type}"  # each device type has its own generator
