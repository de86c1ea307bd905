"""Where a model's observations jump in its random effects: at thresholds in the user's code, and at lagged boluses."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from jaxvpc._numerics.arrays import as_float, lookup
from jaxvpc.engine.plan import Plan, Sample
from jaxvpc.engine.walk import walk
from jaxvpc.model.effects import Effects
from jaxvpc.model.model import Model, by_endpoint
from jaxvpc.model.residual import Error
from jaxvpc.pk.ode import ODE
from jaxvpc.pk.stepping.field import LatestDose
from jaxvpc.pk.structure import Reading, Structure
from jaxvpc.summaries.derivatives.thresholds import Kind, Origin, Threshold, find_thresholds

Eta = dict[str, Float[Array, "subject replicate"]]
Scalars = dict[str, Float[Array, ""]]
MOST_REGIMES = 512
"""Whose thresholds are measured. A regime is a stretch of one subject's records with the same covariates."""


class _Record(NamedTuple):
    """What the user's functions are given for one observation."""

    eta: Scalars
    covariates: Scalars
    sample_covariates: Scalars
    time: Float[Array, ""]
    observed: PyTree[Float[Array, ""]]
    seed: Float[Array, ""]
    """Of its residual error."""


class _Outputs(NamedTuple):
    """All that the user's functions give."""

    lags: dict[int, Array | None]
    """By compartment."""
    rates: list[Array]
    """An ODE's right-hand side."""
    others: list[Array]


def all_thresholds(model: Model, plan: Plan, drawn: bool) -> list[Threshold]:
    """Every threshold in the user's functions, with values that mean nothing. ``drawn``: the effects are random."""
    return _thresholds_at(model, plan, _placeholder(model, plan), drawn)


def is_discrete(model: Model, plan: Plan) -> bool:
    """Whether every endpoint's outcome is discrete."""
    record = _placeholder(model, plan)
    return all(error.discrete for error in _errors(model, plan, model.structure(record.eta, record.covariates), record))


def subject_thresholds(model: Model, plan: Plan, eta: Eta, replicates: int, drawn: bool) -> list[Threshold]:
    """The jumps that depend on effects and covariates alone, each shaped (replicate, regime, ...).

    A large study gives an evenly spaced choice of its regimes.
    """
    blocks = plan.blocks
    stride = math.ceil(blocks.subject.size / MOST_REGIMES)
    subject, covariates = jax.tree.map(lambda x: jnp.ravel(x)[::stride], (blocks.subject, blocks.covariates))

    def of_one(seed: Array, eta: Scalars, covariates: Scalars) -> list[Threshold]:
        # The placeholders reach only thresholds that are left out here.
        record = _placeholder(model, plan)._replace(eta=eta, covariates=covariates, seed=seed)
        return [x for x in _measurable(_thresholds_at(model, plan, record, drawn)) if Origin.SAMPLE not in x.source]

    def of_replicate(seed: Float[Array, ""], eta: dict[str, Float[Array, " subject"]]) -> list[Threshold]:
        own = {name: values[subject] for name, values in eta.items()}
        return jax.vmap(of_one, in_axes=(None, 0, 0), axis_size=len(subject))(seed, own, covariates)

    return jax.vmap(of_replicate, in_axes=(0, 1))(jnp.arange(replicates, dtype=float), eta)


def sample_thresholds(model: Model, plan: Plan, eta: Eta, replicates: int, drawn: bool) -> list[Threshold]:
    """The jumps that depend on the state, time or covariates at a sample, each shaped (replicate, observation)."""

    def at_sample(record: _Record) -> list[Threshold]:
        found = [x for x in _measurable(_thresholds_at(model, plan, record, drawn)) if Origin.SAMPLE in x.source]
        # The walk takes single numbers.
        return [Threshold(value, x.kind, x.source) for x in found for value in x.value.ravel()]

    if not jax.eval_shape(lambda: at_sample(_placeholder(model, plan))):
        return []

    def build(own: tuple[Scalars, Array], covariates: Scalars) -> Structure:
        return model.structure(own[0], covariates)

    def read(own: tuple[Scalars, Array], covariates: Scalars, reading: Reading, sample: Sample) -> list[Threshold]:
        at, time = jax.tree.map(jnp.asarray, (sample.covariates, sample.time))
        return at_sample(_Record(own[0], covariates, at, time, reading.observed, own[1]))

    effects = eta, jnp.broadcast_to(jnp.arange(replicates, dtype=float)[None], (plan.subjects, replicates))
    found = walk(build, read, as_float(plan), effects, replicates)
    return jax.tree.map(jnp.transpose, lookup(found, plan.position[:, None]))


def effect_thresholds(effects: Effects, key: Key[Array, ""]) -> list[Threshold]:
    """Where one subject's draw jumps in the distribution's parameters, as a mixture's does in its proportions."""
    numbers, rest = eqx.partition(effects, eqx.is_inexact_array)

    def sample(numbers: Effects, key: Key[Array, ""]) -> dict[str, Array]:
        return eqx.combine(numbers, rest).sample(key, 1)

    return find_thresholds(sample, (numbers, key), (Origin.PARAMETER, Origin.DRAWN)).thresholds


def _measurable(thresholds: list[Threshold]) -> list[Threshold]:
    """The jumps, except those whose values only the solver sees."""
    return [x for x in thresholds if x.kind is not Kind.KINK and Origin.FLOWING not in x.source]


def _placeholder(model: Model, plan: Plan) -> _Record:
    """A record of ones, for when only the shape of the code matters."""
    one = jnp.ones(())
    eta, covariates = dict.fromkeys(model.effects.names, one), dict.fromkeys(plan.blocks.covariates, one)
    observed = one if plan.features.closed else (one,) * model.structure(eta, covariates).compartments
    return _Record(eta, covariates, dict.fromkeys(plan.blocks.samples.own.covariates, one), one, observed, one)


def _errors(model: Model, plan: Plan, structure: Structure, record: _Record) -> tuple[Error, ...]:
    covariates = record.covariates | record.sample_covariates
    errors = model.error_at(record.eta, covariates, structure.state(record.observed))
    return by_endpoint(errors, plan.features.endpoints)


def _observe(model: Model, plan: Plan, structure: Structure, record: _Record) -> list[Array]:
    """Each endpoint's prediction, and all that its observation is drawn from."""
    values = by_endpoint(structure.prediction(record.observed, record.time), plan.features.endpoints)
    errors, key = _errors(model, plan, structure, record), jax.random.key(record.seed.astype(jnp.uint32))
    # The library's own errors are continuous or discrete, and discrete ones are differentiated by their likelihood.
    draws = [
        error.sample(key, jnp.asarray(values[index % len(values)], float).reshape(1))
        for index, error in enumerate(errors)
        if not error.discrete and not type(error).__module__.startswith("jaxvpc.")
    ]
    return [jnp.asarray(x) for x in (*values, *draws, *jax.tree.leaves(eqx.filter(errors, eqx.is_array)))]


def _thresholds_at(model: Model, plan: Plan, record: _Record, drawn: bool) -> list[Threshold]:
    """Run all of the user's functions once, on this record, and read them for thresholds."""
    numbers, rest = eqx.partition(model, eqx.is_inexact_array)

    def run(numbers: Model, time: Array, state: Array, amount: Array, *fields: PyTree[Array]) -> _Outputs:
        model, record = eqx.combine(numbers, rest), _Record(*fields)
        structure, rates = model.structure(record.eta, record.covariates), None
        if isinstance(structure, ODE):
            # The time since a dose runs on, and its amount does not.
            dose = LatestDose(amount=amount, elapsed=time, time=time)
            rates = structure.rates((state,) * structure.compartments, time, dose)
        lags = {number: dosing.modifiers().get("lag") for number, dosing in structure.dosing.items()}
        others = eqx.filter(structure, eqx.is_array), _observe(model, plan, structure, record)
        return _Outputs(lags, jax.tree.leaves(rates), jax.tree.leaves(others))

    one, structure = jnp.ones(()), model.structure(record.eta, record.covariates)
    effect = Origin.PARAMETER | Origin.DRAWN if drawn and model.effects.names else Origin.PARAMETER
    # Until a lagged dose arrives, the state is exactly zero.
    waits = Origin.FLAT if any(dosing.lag is not None for dosing in structure.dosing.values()) else Origin.NOTHING
    concentration = Origin.ONE_SIGN if structure.closed else Origin.NOTHING
    # The arguments of ``run``, each with what it stands for.
    arguments, sources = zip(
        (numbers, Origin.PARAMETER),
        (one, Origin.FLOWING),
        (one, effect | Origin.FLOWING | Origin.STATE | Origin.ONE_SIGN),
        (one, Origin.PARAMETER | Origin.DOSE),
        (record.eta, effect),
        (record.covariates, Origin.PARAMETER),
        (record.sample_covariates, Origin.PARAMETER | Origin.SAMPLE),
        (record.time, Origin.SAMPLE),
        (record.observed, effect | Origin.SAMPLE | waits | concentration),
        (record.seed, Origin.DRAWN),
        strict=True,
    )
    found = find_thresholds(run, arguments, sources)
    # A switch on the time only bends the states, and the solver sees to that. One on a state can be a jump: a
    # path that only just reaches it may go on quite differently from one that does not, as at a boundary of cure.
    thresholds = [
        Threshold(x.value, Kind.KINK, x.source) if Origin.FLOWING in x.source and Origin.STATE not in x.source else x
        for x in found.thresholds
    ]
    # Lags decide which of two compartments had the latest dose.
    dosed = {*plan.features.boluses, *plan.features.infusions}
    races = len(dosed) > 1 and any(Origin.DOSE in source for source in found.sources.rates)
    for number, lag in found.result.lags.items():
        source = found.sources.lags[number]
        if lag is not None and Origin.DRAWN in source and (races or _shows_at_once(model, plan, record, number)):
            thresholds.append(Threshold(lag, Kind.ANYWHERE, source))
    return thresholds


def _shows_at_once(model: Model, plan: Plan, record: _Record, number: int) -> bool:
    """Whether doses into this compartment change an observation in no time, as infusions and oral doses do not."""
    if number not in plan.features.boluses:
        return False
    structure = model.structure(record.eta, record.covariates)
    if structure.closed:
        # A closed form observes its central compartment, which follows the depot if there is one.
        return number == (2 if "ka" in structure.parameters() else 1)

    def observe(amount: Array) -> list[Array]:
        observed = tuple(amount if place == number else x for place, x in enumerate(record.observed, 1))
        return _observe(model, plan, structure, record._replace(observed=observed))

    return any(Origin.DOSE in source for source in find_thresholds(observe, [jnp.ones(())], [Origin.DOSE]).sources)
