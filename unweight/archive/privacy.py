"""Keeps an output from giving away more than its source did."""

import dataclasses
from pathlib import Path

from unweight.bundle.reader import Bundle
from unweight.checkpoint.hub import Location
from unweight.checkpoint.model import Model
from unweight.delta.base import Base
from unweight.delta.chain import chain_of
from unweight.files import access
from unweight.files.names import is_bundle_part, is_named_as_tensors, is_secret, is_weights


def readers_of(source: Model, base: Base | None, output: Path) -> access.Readers:
    """Those who may read all that a new bundle is made from."""
    readers = access.EVERYONE
    for model in (source, *([base.model] if base else [])):
        readers &= _readers(model.location, [file.path for file in model.files], output)
        readers &= _readers_of_bases(model, output)
    return readers


def readers_of_bundle(bundle: Bundle, location: Location, output: Path) -> access.Readers:
    """Those who may read all that a bundle's files are restored from."""
    paths = [location.path / file.path for file in bundle.files]
    return _readers(location, paths, output) & _readers_of_bases(bundle, output)


def _readers_of_bases(opened: Model | Bundle, output: Path) -> access.Readers:
    readers, chain = access.EVERYONE, chain_of(opened)
    for base in chain.bases() if chain else ():
        readers &= _readers(base.location, [], output)
    return readers


def _readers(location: Location, paths: list[Path], output: Path) -> access.Readers:
    """The readers of those files, and of the weights and containers at the top of `location`."""
    if location.readers is not None:
        return location.readers
    root = location.path
    if not root.exists():  # Reading it will say so.
        return access.EVERYONE
    kinds = is_weights, is_named_as_tensors, is_bundle_part
    at_top = [root / n for n in location.storage.names() if any(is_kind(n) for is_kind in kinds)]
    return access.readers_of([root, *at_top, *paths], output)


def without_secrets(model: Model) -> Model:
    """The model less its well-known files of secrets, which it then lists as left out."""
    secrets = {file.name: "may hold secrets" for file in model.files if is_secret(file.name)}
    files = [file for file in model.files if file.name not in secrets]
    return dataclasses.replace(model, files=files, omitted=model.omitted | secrets)
