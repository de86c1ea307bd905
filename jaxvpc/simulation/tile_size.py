"""How many replicates to simulate at once."""

from jaxvpc._numerics.arrays import on_cpu
from jaxvpc.engine.planning import STEPPED_VECTOR, schedule_for
from jaxvpc.model.model import Model
from jaxvpc.simulation.runtime.devices import default_tile
from jaxvpc.study.study import Study


def tile_for(model: Model, study: Study) -> int:
    schedule = schedule_for(model, study)
    requirements = schedule.requirements
    size = default_tile(max(len(study.dv), schedule.steps // 4, len(study.subjects) * requirements.width // 16))
    return min(size, STEPPED_VECTOR) if on_cpu() and requirements.compartments and not requirements.closed else size
