"""The report's schema, made strict so that a field it doesn't list is a fault too."""

import functools
import json

from harness import ROOT


def _closed(part):
    if isinstance(part, dict):
        closing = {"additionalProperties": False} if "required" in part else {}
        return {name: _closed(value) for name, value in part.items()} | closing
    return part


@functools.cache
def _validator():
    import jsonschema_rs  # A GPU's machine needn't have it.

    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    return jsonschema_rs.validator_for(_closed(schema))


def faults_in(report):
    return [f"{each.instance_path}: {each.message}" for each in _validator().iter_errors(report)]
