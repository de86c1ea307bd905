"""Two real studies, and a published model for one of them."""

from collections.abc import Mapping
from importlib import resources

import jax.numpy as jnp
from jaxtyping import Array

from jaxvpc.model.continuous import Proportional
from jaxvpc.model.model import Covariates, Model
from jaxvpc.model.normal import Normal
from jaxvpc.pk.closed_forms import OneCompartment
from jaxvpc.study.reading.read import read_study
from jaxvpc.study.study import Study

__all__ = ["phenobarbital", "phenobarbital_model", "theophylline"]


def _read(name: str) -> Study:
    with resources.as_file(resources.files(__name__) / name) as path:
        return read_study(path)


def phenobarbital() -> Study:
    """Repeated intravenous doses of phenobarbital in 59 newborns, with 155 serum concentrations.

    TIME is in h, AMT in mg, DV in mg/L and WT (birth weight) in kg; APGAR is the score at five minutes.
    From Grasela and Donn (1985), Developmental Pharmacology and Therapeutics 8, 374-383,
    as ``Phenobarb`` in the R package nlme (Pinheiro and Bates).

    Returns:
        The study, with the covariates WT and APGAR.
    """
    return _read("phenobarbital.csv")


def theophylline() -> Study:
    """One oral dose of theophylline in 12 subjects, with 11 serum concentrations each.

    TIME is in h, AMT in mg, DV in mg/L, WT in kg and DOSE in mg/kg. From a study by Robert Upton, reported
    by Boeckmann, Sheiner and Beal (1994) in the NONMEM Users Guide, Part V, as ``Theoph`` in R's datasets.

    Returns:
        The study, with the covariates WT and DOSE.
    """
    return _read("theophylline.csv")


def _phenobarbital_individual(theta: Mapping[str, Array], eta: Mapping[str, Array], cov: Covariates) -> OneCompartment:
    low_apgar = jnp.where(cov["APGAR"] < 5, 1 + theta["apgar"], 1.0)
    return OneCompartment(
        cl=theta["cl"] * cov["WT"] * jnp.exp(eta["cl"]),
        v=theta["v"] * cov["WT"] * low_apgar * jnp.exp(eta["v"]),
    )


def phenobarbital_model() -> Model:
    """The one-compartment model of ``phenobarbital()``, at the estimates of a NONMEM fit by the pharmpy project.

    Returns:
        A model with log-normal clearance and volume, both in proportion to weight, a larger volume where APGAR is
        below 5, and a proportional error.
    """
    return Model(
        _phenobarbital_individual,
        theta={"cl": 0.00469555, "v": 0.984258, "apgar": 0.158920},
        effects=Normal(variance={"cl": 0.0293508, "v": 0.0279060}),
        error=Proportional(sd=0.0132410**0.5),
    )
