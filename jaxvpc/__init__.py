"""Predictive checks for population pharmacokinetic models, in JAX."""

from jaxvpc import datasets
from jaxvpc._numerics.backend import Backend, use_backend
from jaxvpc.checks.arviz import from_arviz, to_arviz
from jaxvpc.checks.base import Check, Verdict
from jaxvpc.checks.drivers.check import check
from jaxvpc.checks.drivers.expected import expected, expected_variances, summarise
from jaxvpc.checks.drivers.power import power, power_curve
from jaxvpc.checks.drivers.pure import describe, p_value
from jaxvpc.checks.drivers.rates import PowerCurve, RejectionRates
from jaxvpc.checks.drivers.sensitivity import Sensitivity, sensitivity
from jaxvpc.checks.drivers.targets import TargetComparison, compare_targets
from jaxvpc.checks.individuals.comparison import PredictionComparison
from jaxvpc.checks.individuals.estimates import EffectEstimates, estimate_effects
from jaxvpc.checks.individuals.predictions import compare_predictions
from jaxvpc.checks.npc import NPC, NPCCheck, npc
from jaxvpc.checks.npde.check import NPDECheck, npde
from jaxvpc.checks.npde.result import NPDE
from jaxvpc.checks.ranges import CheckResult
from jaxvpc.checks.statistics.counts import CountAbove, CountBelow, CountResiduals
from jaxvpc.checks.statistics.custom import Custom
from jaxvpc.checks.statistics.moments import SD, Mean, Quantile, Variance
from jaxvpc.checks.variance import VarianceCheck, VarianceComponents, variance_components
from jaxvpc.checks.vpc.check import VPCCheck, vpc
from jaxvpc.checks.vpc.result import VPC
from jaxvpc.engine.prediction import predict, predict_status
from jaxvpc.errors import ModelError, SimulationError, StudyError
from jaxvpc.grouping.bin_rules import ByColumn, Centres, EqualCount, EqualWidth, KMeans
from jaxvpc.importers.nonmem.outputs import read_nonmem_table
from jaxvpc.importers.nonmem.read import NonmemRun, read_nonmem
from jaxvpc.inference.likelihood import effects_log_density, importance_sample, log_likelihood, marginal_log_likelihood
from jaxvpc.inference.posterior_draws import PosteriorDraws, posterior_draws
from jaxvpc.inference.posterior_modes import PosteriorModes, posterior_modes
from jaxvpc.inference.status import PosteriorStatus
from jaxvpc.model.continuous import Additive, Combined, LogNormal, Power, Proportional
from jaxvpc.model.effects import Effects
from jaxvpc.model.model import Model
from jaxvpc.model.normal import Normal, StudentT
from jaxvpc.model.occasions import Occasions
from jaxvpc.model.outcomes import Binary, NegativeBinomial, Ordinal, Poisson
from jaxvpc.model.parameter_map import ParameterMap
from jaxvpc.model.parameters import parameters
from jaxvpc.model.residual import Error
from jaxvpc.pk.algebraic import Algebraic
from jaxvpc.pk.closed_forms import OneCompartment, ThreeCompartment, TwoCompartment
from jaxvpc.pk.linear import Linear
from jaxvpc.pk.ode import ODE, Dose
from jaxvpc.pk.ready_made import indirect_response, michaelis_menten, target_mediated, transit_absorption
from jaxvpc.pk.solver import Solver, Status
from jaxvpc.pk.structure import Dosing
from jaxvpc.report.page import write_report
from jaxvpc.simulation.dataset import DataSet
from jaxvpc.simulation.replicates import Replicates
from jaxvpc.simulation.run import Run
from jaxvpc.simulation.simulate import simulate
from jaxvpc.simulation.targets import Conditional, Population
from jaxvpc.simulation.uncertainty import Covariance, Draws
from jaxvpc.study.reading.read import read_study
from jaxvpc.study.study import Study

__all__ = [
    "NPC",
    "NPDE",
    "ODE",
    "SD",
    "VPC",
    "Additive",
    "Algebraic",
    "Backend",
    "Binary",
    "ByColumn",
    "Centres",
    "Check",
    "CheckResult",
    "Combined",
    "Conditional",
    "CountAbove",
    "CountBelow",
    "CountResiduals",
    "Covariance",
    "Custom",
    "DataSet",
    "Dose",
    "Dosing",
    "Draws",
    "EffectEstimates",
    "Effects",
    "EqualCount",
    "EqualWidth",
    "Error",
    "KMeans",
    "Linear",
    "LogNormal",
    "Mean",
    "Model",
    "ModelError",
    "NPCCheck",
    "NPDECheck",
    "NegativeBinomial",
    "NonmemRun",
    "Normal",
    "Occasions",
    "OneCompartment",
    "Ordinal",
    "ParameterMap",
    "Poisson",
    "Population",
    "PosteriorDraws",
    "PosteriorModes",
    "PosteriorStatus",
    "Power",
    "PowerCurve",
    "PredictionComparison",
    "Proportional",
    "Quantile",
    "RejectionRates",
    "Replicates",
    "Run",
    "Sensitivity",
    "SimulationError",
    "Solver",
    "Status",
    "StudentT",
    "Study",
    "StudyError",
    "TargetComparison",
    "ThreeCompartment",
    "TwoCompartment",
    "VPCCheck",
    "Variance",
    "VarianceCheck",
    "VarianceComponents",
    "Verdict",
    "check",
    "compare_predictions",
    "compare_targets",
    "datasets",
    "describe",
    "effects_log_density",
    "estimate_effects",
    "expected",
    "expected_variances",
    "from_arviz",
    "importance_sample",
    "indirect_response",
    "log_likelihood",
    "marginal_log_likelihood",
    "michaelis_menten",
    "npc",
    "npde",
    "p_value",
    "parameters",
    "posterior_draws",
    "posterior_modes",
    "power",
    "power_curve",
    "predict",
    "predict_status",
    "read_nonmem",
    "read_nonmem_table",
    "read_study",
    "sensitivity",
    "simulate",
    "summarise",
    "target_mediated",
    "to_arviz",
    "transit_absorption",
    "use_backend",
    "variance_components",
    "vpc",
    "write_report",
]
