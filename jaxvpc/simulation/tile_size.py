"""How many replicates to simulate at once."""

from jaxvpc._numerics.backend import current_backend
from jaxvpc._numerics.capacity import default_tile
from jaxvpc.engine.planning import schedule_for
from jaxvpc.model.model import Model
from jaxvpc.study.study import Study


def tile_for(model: Model, study: Study) -> int:
    """The replicates in a tile of this model and study, on the current backend."""
    schedule = schedule_for(model, study)
    requirements = schedule.requirements
    # The largest of a replicate's tables, in observations. Steps and constants leave fewer temporaries than those do.
    values = max(len(study.dv), schedule.steps // 4, len(study.subjects) * requirements.system_size // 16)
    size, together = default_tile(values), current_backend().stepped_lanes
    return min(size, together) if requirements.stepped and together is not None else size
