"""Detects changes to the parts of pyhocon that shf.config.hocon.overrides replaces or depends on.

After an upgrade of pyhocon fails here, review each override against the new source, then update its digest.
"""

import glob
import hashlib
import importlib.util
import inspect
from operator import attrgetter

import pyparsing
import pytest

from shf.config.hocon.overrides import MODULE_OVERRIDES

# The start of the SHA-256 of each attribute's source code.
SOURCE_DIGESTS = {
    "ConfigParser.parse": "77280b9ba259",  # Not overridden, but it calls every override.
    "ConfigParser.resolve_package_path": "8f420f09fc00",
    "get_period_expr": "cc0a2bf66cc0",
    "ConcatenatedValueParser": "327e9fc7ec4b",
    "ListParser": "e0dc274c411e",
    "ConfigTreeParser": "50c4a3c4dd12",
    "ConfigSubstitution": "4139530ac08d",
    "ConfigQuotedString": "67c6efb82126",
    "ConfigFactory": "9142576b683e",
    "ConfigInclude": "45ebc448ca7e",
}
# The attributes that pyhocon imports, with the module that defines each.
IMPORTED_ATTRIBUTES = {
    **dict.fromkeys(("Group", "Word", "QuotedString", "Keyword", "Regex", "Suppress", "SkipTo"), pyparsing),
    "glob": glob,
}


@pytest.fixture(scope="module")
def original_module():
    """Return a second instance of pyhocon.config_parser, without the overrides."""
    spec = importlib.util.find_spec("pyhocon.config_parser")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_source_digest(attribute):
    return hashlib.sha256(inspect.getsource(attribute).encode()).hexdigest()[:12]


def test_every_override_is_checked():
    module_attributes = {name for name in SOURCE_DIGESTS if "." not in name}
    assert MODULE_OVERRIDES.keys() == module_attributes | IMPORTED_ATTRIBUTES.keys()


@pytest.mark.parametrize("name", SOURCE_DIGESTS)
def test_source_of_overridden_attribute_is_unchanged(original_module, name):
    assert get_source_digest(attrgetter(name)(original_module)) == SOURCE_DIGESTS[name]


@pytest.mark.parametrize("name", IMPORTED_ATTRIBUTES)
def test_origin_of_overridden_import_is_unchanged(original_module, name):
    assert getattr(original_module, name) is getattr(IMPORTED_ATTRIBUTES[name], name)
