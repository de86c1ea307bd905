"""The workloads as one would first write them in JAX: pad the subjects, scan over events, and vmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import workloads


def _padded(records):
    """Every dose and infusion end as a row, and every subject as long as the longest."""
    rows = records.loc[records.index.repeat(records["ADDL"] + 1)]
    rows = rows.assign(TIME=rows["TIME"] + rows["II"] * rows.groupby(level=0).cumcount())
    infusions = rows[rows["RATE"] > 0]
    ends = infusions.assign(
        TIME=infusions["TIME"] + infusions["AMT"] / infusions["RATE"], RATE=-infusions["RATE"], WT=np.nan
    )
    rows = pd.concat([rows, ends]).sort_values(["ID", "TIME"], kind="stable")
    subjects = rows.groupby("ID")
    columns = [
        subjects["TIME"].diff().fillna(0),
        rows["AMT"].where(rows["RATE"] == 0, 0),
        rows["RATE"],
        subjects["WT"].bfill().fillna(70),
    ]
    place = subjects.ngroup().to_numpy(), subjects.cumcount().to_numpy()
    events = np.tile([0.0, 0, 0, 70], (place[0].max() + 1, place[1].max() + 1, 1))
    events[place] = np.column_stack(columns)
    return events, tuple(index[rows["EVID"] == 0] for index in place)


def _advance(p, state, dt):
    depot, central, peripheral, rate = state
    k10 = p.cl / p.v
    if not hasattr(p, "q"):
        return depot, central * jnp.exp(-k10 * dt), peripheral
    k12, k21 = p.q / p.v, p.q / p.vp
    total = k10 + k12 + k21
    gap = jnp.sqrt(total**2 - 4 * k10 * k21)
    left = 0 if p.ka is None else jnp.exp(-p.ka * dt)
    amounts = [0, 0]
    for sign in (-1, 1):
        k = (total - sign * gap) / 2
        kept = jnp.exp(-k * dt)
        entered = rate * (1 - kept) / k if p.ka is None else p.ka * depot * (kept - left) / (p.ka - k)
        c, q = central * kept + entered, peripheral * kept
        amounts[0] += sign * ((k21 - k) * c + k21 * q) / gap
        amounts[1] += sign * (k12 * c + (k10 + k12 - k) * q) / gap
    return depot * left, *amounts


def simulator(name, records):
    """Returns ``replicates(keys)`` and ``pred()``."""
    events, observed = _padded(records)
    individual = workloads.model(name).individual
    sd = np.sqrt(list(workloads.VARIANCES.values()))

    def subject(eta, events):
        def step(state, event):
            dt, amount, rate, weight = event
            p = individual(workloads.THETA, dict(zip(workloads.VARIANCES, eta, strict=True)), {"WT": weight})
            amounts = list(_advance(p, state, dt))
            amounts[p.ka is None] += amount
            return (*amounts, state[3] + rate), amounts[1] / p.v

        return jax.lax.scan(step, (0.0,) * 4, events)[1]

    def replicate(key):
        first, second = jax.random.split(key)
        f = jax.vmap(subject)(sd * jax.random.normal(first, (len(events), 3)), events)[observed]
        return f + jnp.sqrt(0.04 * f**2 + 0.01) * jax.random.normal(second, f.shape)

    return jax.jit(jax.vmap(replicate)), lambda: jax.vmap(subject)(jnp.zeros((len(events), 3)), events)[observed]
