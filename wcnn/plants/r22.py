"""A small simulated fluorination reactor whose data resembles the WCNN paper's.

It is not the paper's plant, whose data is confidential. Chloroform and hydrogen fluoride (HF) react
over a catalyst in a steam-heated liquid. Product leaves as vapour through a condenser and a reflux
drum. Five PI loops control the HF flow, the reactor's weight (by the chloroform feed), its middle
temperature (by steam), the condenser's outlet temperature and the drum's level. Time is in minutes.

| Class | Fault | Onset |
|---|---|---|
| case1 | the catalyst deactivates | slow |
| case2 | the steam jacket scales | slow |
| case3 | the HF feed carries water, which dilutes it and takes heat | slow |
| case4 | the HF valve sticks | sudden |
| case5 | the condenser loses coolant | sudden |

The slow cases are alike because each lowers conversion and the loops respond in the same way: the
weight controller cuts the chloroform feed. Steam flow and composition, which would tell them apart,
are not among the ten tags. What is left is tenths of a degree in the vertical temperature profile,
which load and ordinary fouling move too.
"""

import math
from dataclasses import dataclass

import numpy as np

from wcnn.plants.plant import Plant

VERSION = 1  # Part of the cache key. Increment it whenever the runs change.
TAGS = [
    "FIQ-3002",  # HF flow
    "TICA-3002",  # the condenser's outlet temperature
    "WIA-3001",  # the reactor's weight
    "LICA-3003",  # the drum's level
    "FIQ-3017",  # chloroform flow
    *(f"TRCA-3001{zone}" for zone in "ABCDE"),  # the reactor's temperatures, bottom to top
]
PERIOD = 60  # seconds
ONSET = 200  # the index of the first faulty sample
SAMPLE_COUNT = 1200
WARM_UP_SAMPLES = 400  # samples that are simulated first and discarded
STEPS_PER_SAMPLE = 4  # Euler steps
NOISE_STD = np.array([2.5, 0.08, 4.0, 0.35, 8.0, 0.1, 0.1, 0.1, 0.1, 0.1])  # in the tags' units
NOMINAL_HF_FLOW = 500.0  # kg/h
NOMINAL_CHLOROFORM_FLOW = 1490.0  # kg/h
NOMINAL_WEIGHT = 9000.0  # kg
REACTOR_SET_POINT = 80.0  # degrees, in the middle zone
OUTLET_SET_POINT = 35.0  # degrees, at the condenser's outlet
LEVEL_SET_POINT = 50.0  # percent of the drum
MAX_BRINE_FLOW = 1.25  # the coolant header's capacity, relative to the nominal flow
# The fraction of the jacket's heat that enters each zone, bottom to top.
JACKET_HEAT_FRACTIONS = np.array([0.34, 0.3, 0.22, 0.14, 0.0])
# The fraction of the heat of reaction and boiling that each zone supplies.
REACTION_HEAT_FRACTIONS = np.array([0.1, 0.2, 0.25, 0.25, 0.2])


@dataclass
class _PIController:
    """A PI controller in velocity form, with its output clipped to 0..2."""

    gain: float
    reset_time: float
    output: float = 1.0
    error: float = 0.0

    def __call__(self, error: float) -> float:
        increment = self.gain * (error - self.error + error / self.reset_time)
        self.output = min(max(self.output + increment, 0.0), 2.0)
        self.error = error
        return self.output


def _sample_drift(rng: np.random.Generator, std: float, time_constant: float) -> np.ndarray:
    """Return an AR(1) process with mean 1, one value per minute of a run."""
    decay = math.exp(-1 / time_constant)
    values = rng.normal(0, std, WARM_UP_SAMPLES + SAMPLE_COUNT)
    for i in range(1, len(values)):
        values[i] = decay * values[i - 1] + math.sqrt(1 - decay**2) * values[i]
    return 1 + values


@dataclass
class _Conditions:
    """The disturbances and fault parameters in one minute."""

    hf_demand: float
    hf_supply: float
    steam_supply: float
    activity: float  # of the catalyst
    heat_transfer: float  # of the jacket
    cooling: float  # of the condenser
    is_onset: bool
    water: float = 0.0  # the fraction of the HF feed
    stiction: float = 0.0  # of the HF valve


def _sample_conditions(fault: int, load: float, rng: np.random.Generator) -> list[_Conditions]:
    """Return the conditions of each minute of a run. Reordering the random draws needs a new `VERSION`."""
    minutes = WARM_UP_SAMPLES + SAMPLE_COUNT
    demand = load * _sample_drift(rng, std=0.006, time_constant=400)
    steam_supply = _sample_drift(rng, std=0.006, time_constant=30)
    coolant = _sample_drift(rng, std=0.01, time_constant=60)
    kinetics = _sample_drift(rng, std=0.003, time_constant=200)
    hf_supply = _sample_drift(rng, std=0.015, time_constant=20)
    fouling = 1 - rng.uniform(0, 0.02) - 0.01 * np.arange(minutes) / minutes
    severity = rng.uniform(0.8, 1.25)

    schedule = []
    for minute in range(minutes):
        since_onset = minute - (WARM_UP_SAMPLES + ONSET - 1)
        slow_severity = severity * (1 - math.exp(-max(since_onset, 0) / 40))
        sudden_severity = severity if since_onset >= 0 else 0.0
        conditions = _Conditions(
            hf_demand=demand[minute],
            hf_supply=hf_supply[minute],
            steam_supply=steam_supply[minute],
            activity=kinetics[minute],
            heat_transfer=fouling[minute],
            cooling=coolant[minute],
            is_onset=since_onset == 0,
        )
        if fault == 1:
            conditions.activity *= 1 - 0.02 * slow_severity
        elif fault == 2:
            conditions.heat_transfer *= 1 - 0.09 * slow_severity
        elif fault == 3:
            conditions.water = 0.016 * slow_severity
        elif fault == 4:
            conditions.stiction = 0.08 * sudden_severity
        elif fault == 5:
            conditions.cooling *= 1 - 0.35 * sudden_severity
        schedule.append(conditions)
    return schedule


class _Controllers:
    """The five PI loops, and the valve positions that they set, relative to the nominal flows."""

    def __init__(self, load: float) -> None:
        self.hf_loop = _PIController(gain=0.3, reset_time=1.0, output=load)
        self.weight_loop = _PIController(gain=0.0012, reset_time=45, output=load)
        self.temperature_loop = _PIController(gain=0.05, reset_time=12, output=load)
        self.condenser_loop = _PIController(gain=0.03, reset_time=8, output=load)
        self.level_loop = _PIController(gain=0.01, reset_time=20, output=load)
        self.hf_valve = self.chloroform_valve = self.steam_valve = self.brine_valve = self.reflux_valve = load

    def update_valves(self, sample: np.ndarray, conditions: _Conditions) -> None:
        """Update the loops and the valve positions, given one sample of `TAGS`."""
        hf_flow, outlet_temperature, weight, level, *_ = sample
        middle_temperature = sample[TAGS.index("TRCA-3001C")]
        hf_command = self.hf_loop(conditions.hf_demand - hf_flow / NOMINAL_HF_FLOW)
        position_error = hf_command - self.hf_valve
        # A sticking valve overshoots when it slips, so the loop cycles. The fault begins with the first slip.
        if abs(position_error) > conditions.stiction or conditions.is_onset:
            self.hf_valve = hf_command + math.copysign(conditions.stiction / 2, position_error)
        self.chloroform_valve = self.weight_loop(NOMINAL_WEIGHT - weight)
        self.steam_valve = self.temperature_loop(REACTOR_SET_POINT - middle_temperature)
        self.brine_valve = min(self.condenser_loop(outlet_temperature - OUTLET_SET_POINT), MAX_BRINE_FLOW)
        self.reflux_valve = self.level_loop(level - LEVEL_SET_POINT)


class _Reactor:
    """The reactor, condenser and drum. Flows and heats are relative to their nominal values."""

    def __init__(self, load: float) -> None:
        self.hf_flow = load
        self.chloroform_flow = load
        self.jacket_heat = load
        self.weight = NOMINAL_WEIGHT
        self.level = LEVEL_SET_POINT
        self.outlet_temperature = OUTLET_SET_POINT
        self.temperatures = np.full(len(JACKET_HEAT_FRACTIONS), REACTOR_SET_POINT)

    def measure_tags(self) -> np.ndarray:
        """Return the noise-free value of each tag."""
        scalars = [NOMINAL_HF_FLOW * self.hf_flow, self.outlet_temperature, self.weight, self.level]
        return np.r_[scalars, NOMINAL_CHLOROFORM_FLOW * self.chloroform_flow, self.temperatures]

    def _compute_heating_rates(self, rate: float, reflux: float, conditions: _Conditions) -> np.ndarray:
        """Return each zone's temperature derivative, in degrees per minute."""
        # Scale forms on the hottest wall, at the bottom, and shifts the heat upward.
        transfer = conditions.heat_transfer
        jacket_fractions = JACKET_HEAT_FRACTIONS * np.array([transfer, transfer, (1 + transfer) / 2, 1, 1])
        heat = self.jacket_heat * jacket_fractions - 0.55 * rate * REACTION_HEAT_FRACTIONS
        heat[0] -= (0.2 + 0.25 * conditions.water) * self.hf_flow  # The cold feed enters at the bottom.
        heat[-1] -= 0.25 * reflux  # The cold reflux enters at the top.
        gradients = np.diff(self.temperatures, prepend=self.temperatures[0], append=self.temperatures[-1])
        return 4.0 * heat + 0.35 * np.diff(gradients)

    def integrate_step(self, controls: _Controllers, conditions: _Conditions) -> None:
        """Take one Euler step of 1 / `STEPS_PER_SAMPLE` minutes."""
        purity = 1 - conditions.water
        temperature_factor = math.exp(0.06 * (self.temperatures[:2].mean() - 83.7))
        rate = conditions.activity * self.hf_flow * purity * temperature_factor
        heating_rates = self._compute_heating_rates(rate, controls.reflux_valve, conditions)
        self.temperatures += heating_rates / STEPS_PER_SAMPLE

        # HF that does not react boils off and loads the condenser.
        vapour = rate + 2.0 * (self.hf_flow * purity - rate)
        condensed = conditions.cooling * controls.brine_valve * (self.outlet_temperature - 5) / 30
        self.outlet_temperature += 4.0 * (vapour - condensed) / STEPS_PER_SAMPLE
        self.level += 4.0 * (condensed - controls.reflux_valve) / STEPS_PER_SAMPLE
        unreacted = NOMINAL_CHLOROFORM_FLOW / 60 * (self.chloroform_flow - rate)
        self.weight += (unreacted + 8.0 * (controls.reflux_valve - condensed)) / STEPS_PER_SAMPLE

        # The flows and the jacket follow their valves with first-order lags.
        self.hf_flow += (controls.hf_valve * conditions.hf_supply - self.hf_flow) / 0.8 / STEPS_PER_SAMPLE
        self.chloroform_flow += (controls.chloroform_valve - self.chloroform_flow) / 1.5 / STEPS_PER_SAMPLE
        self.jacket_heat += (
            (controls.steam_valve * conditions.steam_supply - self.jacket_heat) / 4 / STEPS_PER_SAMPLE
        )


def simulate_samples(fault: int, load: float, rng: np.random.Generator) -> np.ndarray:
    """Return one run as samples x tags. `fault` 0 is normal, and `load` is relative to nominal production."""
    schedule = _sample_conditions(fault, load, rng)
    noise = rng.normal(size=(len(schedule), len(TAGS))) * NOISE_STD
    reactor = _Reactor(load)
    controllers = _Controllers(load)
    rows = np.empty_like(noise)
    for minute, conditions in enumerate(schedule):
        rows[minute] = reactor.measure_tags() + noise[minute]
        controllers.update_valves(rows[minute], conditions)
        for _ in range(STEPS_PER_SAMPLE):
            reactor.integrate_step(controllers, conditions)
    return rows[WARM_UP_SAMPLES:]


PLANT = Plant(
    name="r22",
    version=VERSION,
    tags=TAGS,
    period=PERIOD,
    onset=ONSET,
    fault_prefix="case",
    fault_count=5,
    default_faults=range(1, 6),
    simulate=simulate_samples,
)
