"""Predictive checks for population pharmacokinetic models, in JAX."""

from jaxvpc import datasets
from jaxvpc.checks.check import Check, check
from jaxvpc.checks.estimates import EffectEstimates, estimate_effects
from jaxvpc.checks.predictions import PredictionComparison, compare_predictions
from jaxvpc.checks.statistics import SD, CountAbove, CountBelow, CountResiduals, Custom, Mean, Quantile, Variance
from jaxvpc.checks.targets import TargetComparison, compare_targets
from jaxvpc.checks.variance import VarianceComponents, variance_components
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
    "SD",
    "VPC",
    "Additive",
    "Check",
    "Combined",
    "Conditional",
    "CountAbove",
    "CountBelow",
    "CountResiduals",
    "Custom",
    "Dosing",
    "EffectEstimates",
    "LogNormal",
    "Mean",
    "Model",
    "ModelError",
    "Normal",
    "OneCompartment",
    "Population",
    "PredictionComparison",
    "Proportional",
    "Quantile",
    "Replicates",
    "SimulationError",
    "Study",
    "StudyError",
    "TargetComparison",
    "ThreeCompartment",
    "TwoCompartment",
    "Variance",
    "VarianceComponents",
    "check",
    "compare_predictions",
    "compare_targets",
    "datasets",
    "estimate_effects",
    "predict",
    "read_study",
    "simulate",
    "variance_components",
    "vpc",
]
