import json
from typing import get_args, get_origin, get_type_hints, is_typeddict

import wcnn
from wcnn.summary import Summary


def assert_has_type(value, annotation):
    """Assert that each TypedDict within `value` has its required keys, and no undeclared one."""
    if is_typeddict(annotation):
        hints = get_type_hints(annotation)
        assert annotation.__required_keys__ <= value.keys() <= hints.keys()
        for key, item in value.items():
            assert_has_type(item, hints[key])
    elif (container := get_origin(annotation)) in (dict, list):
        assert isinstance(value, container)
        for item in value.values() if container is dict else value:
            assert_has_type(item, get_args(annotation)[-1])


def test_summaries_are_json_values_of_declared_type(model, detector, plant):
    updated = wcnn.update(detector, plant.make_run(seed=1, rows=2000))
    for summary in (model.summary, detector.summary, updated.summary):
        assert json.loads(json.dumps(summary)) == summary
        assert_has_type(summary, Summary)
