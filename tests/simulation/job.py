"""One process of a run on several devices: ``python -m … out.npz [address number]``."""

import sys

import jax
import numpy as np


def results(**options):
    import jaxvpc
    from jaxvpc.simulation.replicates import run_of
    from jaxvpc.simulation.runtime.tile_functions import TileFunction

    from ..helpers import bolus_design, bolus_model

    study = jaxvpc.read_study(bolus_design()).with_observations(np.linspace(0.5, 3, 100))
    replicates = jaxvpc.Replicates(bolus_model(), study, key=jax.random.key(0), count=101, tile=8, **options)
    used = set()

    run, later = run_of(replicates), run_of(replicates[3:])

    def first(start):
        y = later.source.tile(start).values
        used.update(device.id for device in y.devices())
        return np.asarray(y)[:, 0]

    found = {
        "values": run.driver.stack_tiles(later.source, first),
        "few": replicates[:3].to_array(),
        "vpc": jaxvpc.vpc(replicates).to_frame().select_dtypes(float).to_numpy(),
        "sum": run.total(TileFunction(lambda _, data, places: data.values.sum(axis=0), takes_numpy=True)),
    }

    def failing(start):
        if start == 96:
            raise ValueError("the last tile")
        return 0

    try:
        run.driver.add_tiles(run.source, failing)
    except ValueError as error:
        found["failed"] = float(str(error) == "the last tile")
    return found, sorted(used)


if __name__ == "__main__":
    out, *cluster = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 3)
    if cluster:
        address, number = cluster
        jax.distributed.initialize(
            address, 2, int(number), coordinator_bind_address=address, initialization_timeout=120
        )
    found, used = results(mesh=jax.sharding.Mesh(jax.devices()[1:], "replicate") if cluster else None)
    np.savez(out, **found, used=used)
