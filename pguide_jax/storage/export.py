"""The export: a self-contained directory with everything that sampling needs."""

import hashlib
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, PyTree
from pydantic import Field, NonNegativeInt

from pguide_jax.config.schema import flatten_mapping
from pguide_jax.errors import FULL_DISK_HINT, PGuideError, wrap_errors
from pguide_jax.flow.gaussian import Gaussian
from pguide_jax.io.atomic import write_atomically
from pguide_jax.io.checksums import compute_sha256
from pguide_jax.io.console import logger
from pguide_jax.io.records import Record
from pguide_jax.models.custom import Network
from pguide_jax.models.networks import build_network, create_abstract_params, init_classifier
from pguide_jax.models.vector_prior import Prior, create_abstract_vector_prior
from pguide_jax.pretrained import vae_loading
from pguide_jax.runtime.sharding import copy_to_host, create_replicated_shapes
from pguide_jax.storage import array_store, manifest_edits, model_card
from pguide_jax.storage.model_spec import ModelSpec
from pguide_jax.storage.orbax_errors import report_errors_once
from pguide_jax.storage.provenance import History

_BUNDLED_VAE = "./vae"
_SAMPLER_FILE = "sampler.jax"
_WEIGHTS_DIRECTORY = "weights"


class ClassifierWeights(NamedTuple):
    """A classifier's EMA parameters, and E[x₁ | y] − E[x₁] with the null label last."""

    params: PyTree
    mean_shifts: Float[Array, "classes+1 *shape"]


class Weights(NamedTuple):
    """The velocity network's EMA parameters, and the prior, whose table has the null label last."""

    params: PyTree
    prior: Prior
    classifier: ClassifierWeights | None = None
    # From `steer`: μ_y − μ_∅ for each label, or its slopes for a vector and then its intercept.
    offsets: Float[Array, "rows *shape"] | None = None
    guide: PyTree = None  # the parameters of the guide of autoguidance

    def to_dict(self) -> dict[str, PyTree]:
        """Return the fields that are not None, by name."""
        return {name: part for name, part in self._asdict().items() if part is not None}


class StoredModel(NamedTuple):
    """A model as an export stores it, with its training step and history."""

    spec: ModelSpec
    weights: Weights
    step: int
    history: History = History()


class CompiledSampler(NamedTuple):
    """A sampler serialized by `jax.export`, and the option that its scale argument sets."""

    program: bytes
    scale_name: str


class Manifest(Record):
    """`model.json`, the record of an export."""

    FILE = "model.json"
    VERSION = 1

    step: NonNegativeInt
    model: ModelSpec
    sha256: dict[str, str]  # of each file in weights/
    history: History = History()
    card_sha256: str = ""  # of the generated model card, to detect a user's edits
    generated_hashes: dict[str, str] = Field(default_factory=dict)  # to detect edits to `model`


def compute_weights_fingerprint(weights: PyTree) -> str:
    """Return the SHA-256 hex digest of the bytes of all arrays in `weights`, in pytree order."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def create_abstract_prior(spec: ModelSpec) -> Prior:
    """Return the shapes of the prior, whose mean and std are float32 (classes + 1, *spec.shape)."""
    if spec.vectors:
        return create_abstract_vector_prior(spec.vectors, spec.shape, spec.prior_kind != "standard")
    table: PyTree = jax.ShapeDtypeStruct((len(spec.class_names) + 1, *spec.shape), jnp.float32)
    return Gaussian(table, table)


def create_abstract_weights(spec: ModelSpec) -> Weights:
    """Return the shapes and dtypes of the weights of `spec`, replicated on the current devices."""
    params = create_abstract_params(
        spec.architecture,
        len(spec.class_names),
        spec.shape,
        spec.is_distilled,
        spec.is_flow_map,
        spec.vector_size,
    )
    prior, classifier = create_abstract_prior(spec), None
    if spec.classifier:
        network = build_network(spec.classifier, len(spec.class_names), jnp.float32)
        shapes = jax.eval_shape(lambda: init_classifier(network, jax.random.key(0), spec.shape))
        classifier = ClassifierWeights(shapes, prior.mean)
    offsets: PyTree = None
    if spec.has_offsets:
        row_count = (spec.vector_size or len(spec.class_names)) + 1
        offsets = jax.ShapeDtypeStruct((row_count, *spec.shape), jnp.float32)
    guide = None
    if spec.guide:
        guide = create_abstract_params(
            spec.guide, len(spec.class_names), spec.shape, vector_size=spec.vector_size
        )
    return create_replicated_shapes(Weights(params, prior, classifier, offsets, guide))


def write_export(
    directory: Path,
    model: StoredModel,
    *,
    replace: bool = False,
    compiled: CompiledSampler | None = None,
    generated: ModelSpec | None = None,
) -> Path:
    """Write an export atomically.

    Args:
        directory: The output directory.
        model: The model to store.
        replace: Whether to replace an existing export. Files that a user added are kept.
        compiled: A sampler to store beside the weights.
        generated: `model.spec` without a user's edits, if it has any.

    Returns:
        The directory that was written.
    """
    if replace and (directory / _SAMPLER_FILE).exists():
        logger.warning(
            f"The new {directory} has no {_SAMPLER_FILE}. Run `pguide export --compiled` to "
            "create one."
        )
    spec, arrays = model.spec, copy_to_host(model.weights.to_dict())
    generated_names = [_WEIGHTS_DIRECTORY, Manifest.FILE, _SAMPLER_FILE]
    vae_directory = None
    # A local VAE is bundled, since other machines could not download it.
    if spec.latents and Path(spec.latents.vae).is_absolute():
        vae_directory = vae_loading.resolve_vae_directory(spec.latents)
        spec = spec.replace_vae_location(_BUNDLED_VAE)
        generated_names.append(Path(_BUNDLED_VAE).name)

    def list_excluded_names(parent: str, _: list[str]) -> list[str]:
        return generated_names if Path(parent) == directory else []

    def write_files(staged: Path) -> None:
        if replace and directory.is_dir():
            shutil.copytree(directory, staged, symlinks=True, ignore=list_excluded_names)
        with wrap_errors(f"Cannot write {directory}", FULL_DISK_HINT):
            _write_weights(staged, arrays)
        if vae_directory:
            (staged / _BUNDLED_VAE).mkdir()
            for name in vae_loading.FILES:
                shutil.copyfile(vae_directory / name, staged / _BUNDLED_VAE / name)
        if compiled:
            (staged / _SAMPLER_FILE).write_bytes(compiled.program)
        scale_name = compiled.scale_name if compiled else None
        card = model_card.format_model_card(spec, model.step, model.history, scale_name).encode()
        card_path = staged / model_card.FILE
        if not card_path.exists() or _has_generated_card(directory):
            card_path.unlink(missing_ok=True)
            card_path.write_bytes(card)
        Manifest(
            step=model.step,
            model=spec,
            sha256=_compute_checksums(staged / _WEIGHTS_DIRECTORY),
            history=model.history,
            card_sha256=hashlib.sha256(card).hexdigest(),
            generated_hashes=manifest_edits.hash_editable_values(
                (generated or model.spec).model_dump(mode="json")
            ),
        ).write_json(staged)

    return write_atomically(directory, write_files, replace=replace)


def _write_weights(export_directory: Path, arrays: PyTree) -> None:
    export_directory.mkdir(exist_ok=True)
    first_host_only = ocp.options.MultiprocessingOptions(active_processes={0})
    with (
        report_errors_once(),
        array_store.alias_directory(export_directory) as alias,
        ocp.StandardCheckpointer(multiprocessing_options=first_host_only) as checkpointer,
    ):
        checkpointer.save(alias / _WEIGHTS_DIRECTORY, arrays)
    weights_directory = export_directory / _WEIGHTS_DIRECTORY
    array_store.verify_arrays(weights_directory, [leaf.shape for leaf in jax.tree.leaves(arrays)])
    # Orbax writes the absolute path to this file, which must not appear in a shared export.
    (weights_directory / "commit_success.txt").write_text("Complete.")


def update_export(directory: Path, model: StoredModel) -> StoredModel:
    """Write or replace the export of a run or job, and keep a user's edits to `model.json`.

    Returns:
        `model` with those edits, as it was stored.
    """
    edited = model._replace(spec=_apply_edits(directory, model.spec))
    write_export(directory, edited, replace=True, generated=model.spec)
    return edited


def _apply_edits(directory: Path, spec: ModelSpec) -> ModelSpec:
    try:
        stored = Manifest.read_json(directory)
    except PGuideError:  # An absent or corrupt manifest is generated again.
        return spec
    existing, generated = stored.model.model_dump(mode="json"), spec.model_dump(mode="json")
    hashes = stored.generated_hashes or manifest_edits.infer_generated_hashes(
        existing, generated, stored.history
    )
    edits = manifest_edits.find_edits(existing, generated, hashes)
    if not edits:
        return spec
    path = directory / Manifest.FILE
    logger.info(f"Keeping the edits to {', '.join(edits)} in {path}.")
    values = unflatten_dict(dict(flatten_mapping(generated)) | edits, sep=".")
    # The other fields stay objects, since a custom architecture holds its network.
    edited_fields = {field: values[field] for field in (key.partition(".")[0] for key in edits)}
    return ModelSpec.parse_values(dict(spec) | edited_fields, f"edit in {path}")


def read_export(directory: Path, network: Network | None = None) -> StoredModel:
    """Verify the checksums of an export, and read it.

    Args:
        directory: The export.
        network: The custom network that the model was trained with, if any.

    Returns:
        The model, with its weights replicated on the devices.
    """
    manifest, weights_directory = Manifest.read_json(directory), directory / _WEIGHTS_DIRECTORY
    spec = manifest.model.attach_network(network)
    if spec.latents and spec.latents.vae == _BUNDLED_VAE:
        spec = spec.replace_vae_location(str(directory.resolve() / _BUNDLED_VAE))
    hint = "Copy the complete directory again, or export the model again from its workdir."
    actual_checksums = _compute_checksums(weights_directory)
    for name, checksum in manifest.sha256.items():
        if actual_checksums.get(name) != checksum:
            problem = "corrupt" if name in actual_checksums else "missing"
            raise PGuideError(f"{weights_directory / name} is {problem}. {hint}")
    problem = f"{weights_directory} does not match {Manifest.FILE}"
    if network:
        problem = f"{weights_directory} does not match `network`"
        hint = "Pass the network that the model was trained with."
    with wrap_errors(problem, hint):
        restored = array_store.restore_arrays(
            weights_directory, create_abstract_weights(spec).to_dict()
        )
    return StoredModel(spec, Weights(**restored), manifest.step, manifest.history)


def has_edited_card(directory: Path) -> bool:
    """Return whether `directory` is an export whose model card a user has edited."""
    has_card = (directory / Manifest.FILE).exists() and (directory / model_card.FILE).exists()
    return has_card and not _has_generated_card(directory)


def _has_generated_card(directory: Path) -> bool:
    try:
        return Manifest.read_json(directory).card_sha256 == compute_sha256(
            directory / model_card.FILE
        )
    except PGuideError:
        return False


def _compute_checksums(directory: Path) -> dict[str, str]:
    files = sorted(filter(Path.is_file, directory.rglob("*")))
    return {path.relative_to(directory).as_posix(): compute_sha256(path) for path in files}
