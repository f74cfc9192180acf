"""Kubernetes manifests, and the files that a pod gets from them."""

import yaml


def parse_manifests(text):
    """Return the objects in `text` by kind."""
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text) if manifest}


def write_config_files(config_map, directory, replacements=None):
    """Write the keys of `config_map` as files, with each key of `replacements` replaced by its value."""
    files = config_map["data"]
    for old_text, new_text in (replacements or {}).items():
        assert any(old_text in text for text in files.values()), old_text
        files = {name: text.replace(old_text, new_text) for name, text in files.items()}
    for name, text in files.items():
        (directory / name).write_text(text)
