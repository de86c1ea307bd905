"""How many replicates to simulate at once."""

from jaxvpc._numerics.arrays import on_cpu
from jaxvpc.engine.planning import STEPPED_VECTOR, schedule_for
from jaxvpc.model.model import Model
from jaxvpc.simulation.runtime.devices import default_tile
from jaxvpc.study.study import Study


def tile_for(model: Model, study: Study) -> int:
    schedule = schedule_for(model, study)
    needs = schedule.needs
    size = default_tile(max(len(study.dv), schedule.steps // 4, len(study.subjects) * needs.width // 16))
    return min(size, STEPPED_VECTOR) if on_cpu() and needs.compartments and not needs.closed else size
