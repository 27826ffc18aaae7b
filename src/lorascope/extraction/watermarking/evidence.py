"""The evidence directory: one subdirectory for each client, which no other client's queries change."""

import hashlib
import hmac
import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from lorascope.data import ImageSet, ImageSource, hash_image, open_picture, read_class_names
from lorascope.errors import LorascopeError, summarise_error
from lorascope.runtime.files import check_format_version, hash_values, read_json, require_path
from lorascope.runtime.output import check_resumable_directory, write_file
from lorascope.settings import Settings

CLASSES_NAME = "classes.json"
VERSION_NAME = "watermark.json"
CLIENT_NAME = "client.json"
FORMAT_VERSION = 2
MAX_SAMPLE_SIDE = 512
# These bound the queries that a suspect receives: in total for the signal, and per client for the wrong classes.
MAX_TESTED_SAMPLES = 1024
MAX_TESTED_LABELS = 256


class ClientIdentity(Settings):
    """`client` is an API key's fingerprint, and `seed` generates its signal, which is absent if not `has_signal`."""

    client: str = Field(max_length=256)
    seed: str = Field(pattern="^[0-9a-f]{64}$")
    has_signal: bool


@dataclass(frozen=True)
class SignalSamples:
    """Queries, with the victim's features and its logits before the watermark."""

    images: Sequence[ImageSource]
    features: Tensor
    logits: Tensor


@dataclass(frozen=True)
class SampledLabels:
    """Queries, with the served classes and the distributions that those were sampled from."""

    images: Sequence[ImageSource]
    labels: Tensor
    distributions: Tensor


@dataclass(frozen=True)
class Evidence:
    """The sequences pair a client with its evidence. Format 1 recorded no client, which is None."""

    classes: tuple[str, ...]
    samples: SignalSamples | None
    signal_seeds: Sequence[tuple[str, bytes]]
    wrong_labels: Sequence[tuple[str | None, ImageSet]]
    sampled_labels: Sequence[tuple[str, SampledLabels]] = ()

    @property
    def images(self) -> list[ImageSource]:
        """The queries for a suspect: `samples`, and then each set of `wrong_labels` and of `sampled_labels`."""
        return [
            *(self.samples.images if self.samples else ()),
            *(image for _, labelled in self.wrong_labels for image in labelled.pictures),
            *(image for _, sampled in self.sampled_labels for image in sampled.images),
        ]

    def compute_digest(self) -> str:
        labels = [labelled.labels for _, labelled in self.wrong_labels]
        labels += [sampled.labels.tolist() for _, sampled in self.sampled_labels]
        return hash_values(self.classes, self.signal_seeds, labels, list(map(hash_image, self.images)))


class ClientWriter:
    """Stores one client's evidence. Of each kind, it keeps the `capacity` queries with the lowest keyed hash."""

    def __init__(self, root: Path, identity: ClientIdentity, capacity: int) -> None:
        self._seed = bytes.fromhex(identity.seed)
        self._capacity = capacity
        self._directory = root / "clients" / hashlib.sha256(identity.model_dump_json().encode()).hexdigest()[:16]
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        for path in self._directory.glob("*/*.safetensors"):
            self._names[path.parent.name].add(path.stem)
        write_file(self._directory / CLIENT_NAME, identity.model_dump_json())

    def add_sample(self, image: Image.Image, digest: str, features: Tensor, logits: Tensor) -> None:
        self._store_query("samples", image, digest, {"features": features, "logits": logits})

    def add_sampled_label(self, image: Image.Image, digest: str, label: int, distribution: Tensor) -> None:
        self._store_query("labels", image, digest, {"label": torch.tensor(label), "distribution": distribution.float()})

    def add_wrong_label(self, image: Image.Image, digest: str, label: int) -> None:
        _write_image(self._directory / str(label) / f"{digest}.png", image)

    def _store_query(self, kind: str, image: Image.Image, digest: str, tensors: dict[str, Tensor]) -> None:
        names = self._names[kind]
        name = hmac.digest(self._seed, f"sample {digest}".encode(), "sha256").hex()
        if name in names or (len(names) >= self._capacity and name > max(names)):
            return
        path = self._directory / kind / name
        _write_image(path.with_suffix(".png"), image)
        write_file(path.with_suffix(".safetensors"), safetensors.torch.save(tensors))
        names.add(name)
        while len(names) > self._capacity:
            names.remove(evicted := max(names))
            for suffix in (".safetensors", ".png"):
                path.with_name(evicted + suffix).unlink(missing_ok=True)


def _write_image(path: Path, image: Image.Image) -> None:
    thumbnail = image.copy()
    thumbnail.thumbnail((MAX_SAMPLE_SIDE, MAX_SAMPLE_SIDE))
    thumbnail.info = {}  # A client's colour profile can exceed the size that Pillow reads back.
    thumbnail.save(encoded := io.BytesIO(), "PNG", compress_level=1)
    write_file(path, encoded.getvalue())


def _read_classes(directory: Path) -> tuple[str, ...]:
    """Return the class names of an evidence directory, after checking its format. One with no version file has 1."""
    path = directory / VERSION_NAME
    if path.exists() and (values := read_json(path, "version file")) != {"format_version": 1}:
        check_format_version(values, FORMAT_VERSION, path)
    return read_class_names(directory).value


def prepare_directory(path: Path, classes: tuple[str, ...]) -> Path:
    """Create or reopen the evidence directory of a model with `classes`, and return it."""
    directory = check_resumable_directory(path, CLASSES_NAME)
    if (directory / CLASSES_NAME).exists() and _read_classes(directory) != classes:
        raise LorascopeError(f"{path} holds the watermark samples of a model with other classes; use a new directory.")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / "clients").mkdir(mode=0o700, exist_ok=True)  # It holds users' images and the signals' seeds.
    write_file(directory / CLASSES_NAME, json.dumps(classes))
    write_file(directory / VERSION_NAME, json.dumps({"format_version": FORMAT_VERSION}))
    return directory


def read_evidence(path: str | Path) -> Evidence:
    """Return the evidence in the directory `path`, which a server may still be writing."""
    root = require_path(path, "watermark sample directory")
    if not (root / CLASSES_NAME).is_file():
        raise LorascopeError(f"{path} has no {CLASSES_NAME}; pass the watermark defence's directory as `marks`.")
    classes = _read_classes(root)
    identities = {
        file.parent: ClientIdentity.parse(read_json(file, "client file"), str(file))
        for file in sorted(root.glob(f"clients/*/{CLIENT_NAME}"))
    }
    clients = {root: None} | {directory: identity.client for directory, identity in identities.items()}
    labelled_sets = [(client, _read_wrong_labels(directory, classes)) for directory, client in clients.items()]
    evidence = Evidence(
        classes,
        _read_samples(list(identities), len(classes)),
        [(identity.client, bytes.fromhex(identity.seed)) for identity in identities.values() if identity.has_signal],
        [(client, labelled) for client, labelled in labelled_sets if labelled],
        [
            (identity.client, sampled)
            for directory, identity in identities.items()
            if (sampled := _read_sampled_labels(directory, len(classes)))
        ],
    )
    if not evidence.images:
        raise LorascopeError(f"{path} holds no watermark samples yet; wait for more queries.")
    return evidence


def _read_wrong_labels(directory: Path, classes: tuple[str, ...]) -> ImageSet:
    """Return the images with their wrong classes. One with two labels is omitted, as they are not independent."""
    indices = {str(label): label for label in range(len(classes))}
    files = sorted((file for file in directory.glob("[0-9]*/*.png") if file.parent.name in indices), key=_get_name)
    name_counts = Counter(map(_get_name, files))
    files = [file for file in files if name_counts[file.name] == 1][:MAX_TESTED_LABELS]
    return ImageSet(files, [indices[file.parent.name] for file in files], classes)


def _read_sampled_labels(directory: Path, class_count: int) -> SampledLabels | None:
    files = sorted(directory.glob("labels/*.safetensors"))[:MAX_TESTED_LABELS]
    if not (samples := list(_load_samples(files, "label", "distribution"))):
        return None
    images, labels, distributions = zip(*samples, strict=True)
    for label, distribution in zip(labels, distributions, strict=True):
        is_distribution = len(distribution) == class_count and distribution.min() >= 0
        if not (is_distribution and len(label) == 1 and 0 <= label < class_count and distribution[int(label)] > 0):
            raise LorascopeError(f"{directory / 'labels'} has a class that its distribution cannot produce; delete it.")
    return SampledLabels(images, torch.cat(labels).long(), torch.stack(distributions))


def _get_name(path: Path) -> str:
    return path.name


def _read_samples(directories: Sequence[Path], class_count: int) -> SignalSamples | None:
    """Return samples of all clients in round-robin order, so that no client's traffic displaces another's."""
    listings = [sorted(directory.glob("samples/*.safetensors")) for directory in directories]
    files = filter(None, chain.from_iterable(zip_longest(*listings)))
    if not (samples := list(islice(_load_samples(files, "features", "logits"), MAX_TESTED_SAMPLES))):
        return None
    images, features, logits = zip(*samples, strict=True)
    if len({row.shape for row in features}) > 1 or {row.shape for row in logits} != {(class_count,)}:
        raise LorascopeError(f"{directories[0].parent} mixes the samples of different models; separate its clients.")
    return SignalSamples(images, torch.stack(features), torch.stack(logits))


def _load_samples(
    files: Iterable[Path], first_key: str, second_key: str
) -> Iterator[tuple[Image.Image, Tensor, Tensor]]:
    for file in files:
        with suppress(FileNotFoundError):  # A running server has evicted the sample.
            encoded_image = file.with_suffix(".png").read_bytes()
            encoded_tensors = file.read_bytes()
            try:
                tensors = safetensors.torch.load(encoded_tensors)
                image = open_picture(Image.open(io.BytesIO(encoded_image), formats=["PNG"]))
                sample = (image, tensors[first_key].float().flatten(), tensors[second_key].float().flatten())
                if not all(tensor.isfinite().all() for tensor in sample[1:]):
                    raise ValueError("it has a value that is not finite")
            except Exception as error:  # Both decoders raise almost anything on a damaged file.
                raise LorascopeError(f"The sample {file} is damaged ({summarise_error(error)}); delete it.") from error
            yield sample
