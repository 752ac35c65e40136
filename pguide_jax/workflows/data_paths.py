"""Resolving the paths in a config, so that a run can resume from any working directory."""

from pathlib import Path
from typing import Any

from pguide_jax.config.training import Settings
from pguide_jax.storage.data_locations import find_location, find_training_data
from pguide_jax.storage.workdir_records import Run

# The config keys, as (section, key), whose paths a resumed run opens again.
_PATH_KEYS = (("data", "source"), ("data", "vae"), ("log", "score_data"))


def locate_config_paths(settings: Settings, workdir: Path) -> dict[str, str]:
    """Return the location of each path in `settings` that exists, keyed by the path as written.

    A path that does not exist in the working directory is looked up where the run in `workdir`
    last located it.
    """
    stored_run = Run.read_json(workdir) if (workdir / Run.FILE).is_file() else None
    recorded_locations = stored_run.locations if stored_run else {}
    paths = [getattr(getattr(settings, section), key) for section, key in _PATH_KEYS]
    locations = {path: find_location([path, recorded_locations.get(path, "")]) for path in paths}
    source = settings.data.source
    if stored_run and stored_run.settings.data.source == source and not locations[source]:
        locations[source] = find_training_data(source, "", workdir)
    return {path: location for path, location in locations.items() if location}


def substitute_locations(settings: Settings, locations: dict[str, str]) -> Settings:
    """Return `settings` with each path replaced by its entry in `locations`, if it has one."""
    values: dict[str, Any] = settings.model_dump()
    for section, key in _PATH_KEYS:
        values[section][key] = locations.get(values[section][key], values[section][key])
    return Settings.parse_values(values, "config")
