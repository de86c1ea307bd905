"""How many replicates to simulate at once."""

import math

from jaxvpc._numerics.backend import current_backend
from jaxvpc._numerics.capacity import default_tile
from jaxvpc.engine.planning import schedule_for
from jaxvpc.model.model import Model
from jaxvpc.study.study import Study

_VECTOR = 8
"""A tile of a multiple of this many replicates fills whole vectors, and can be cut into batches."""


def tile_for(model: Model, study: Study) -> int:
    """The replicates in a tile of this model and study, on the current backend."""
    schedule = schedule_for(model, study)
    requirements = schedule.requirements
    # The largest of a replicate's tables, in observations. Steps and constants leave fewer temporaries than those do.
    values = max(len(study.dv), schedule.steps // 4, len(study.subjects) * requirements.system_size // 16)
    size, together = default_tile(values), current_backend().stepped_lanes
    return min(size, together) if requirements.stepped and together is not None else size


def even_tile(count: int, largest: int) -> int:
    """The size of the fewest equal tiles that cover a known count, so that the last wastes little."""
    share = math.ceil(count / math.ceil(count / largest))
    return share if share < _VECTOR else min(math.ceil(share / _VECTOR) * _VECTOR, largest)
