"""Predictive checks for population pharmacokinetic models, in JAX."""

from jaxvpc import datasets
from jaxvpc.checks.vpc import VPC, vpc
from jaxvpc.data.read import read_study
from jaxvpc.data.study import Study
from jaxvpc.errors import ModelError, SimulationError, StudyError
from jaxvpc.model.effects import Normal
from jaxvpc.model.model import Model
from jaxvpc.model.prediction import predict
from jaxvpc.model.residual import Additive, Combined, LogNormal, Proportional
from jaxvpc.pk.closed_forms import OneCompartment, ThreeCompartment, TwoCompartment
from jaxvpc.pk.structure import Dosing
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.simulate import simulate
from jaxvpc.simulation.targets import Conditional, Population

__all__ = [
    "VPC",
    "Additive",
    "Combined",
    "Conditional",
    "Dosing",
    "LogNormal",
    "Model",
    "ModelError",
    "Normal",
    "OneCompartment",
    "Population",
    "Proportional",
    "Replicates",
    "SimulationError",
    "Study",
    "StudyError",
    "ThreeCompartment",
    "TwoCompartment",
    "datasets",
    "predict",
    "read_study",
    "simulate",
    "vpc",
]
