"""One process of a search: it calls `Study.optimize` until the shared study has enough trials."""

import logging
import math
import signal
import time
from contextlib import nullcontext, suppress

import optuna
from lightning.pytorch.callbacks import LambdaCallback
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from wcnn.signals import handle_signals
from wcnn.training.trainer.checkpoints import ExitOnSignal
from wcnn.training.tuning.database import Database, is_disconnect
from wcnn.training.tuning.journal import Journal
from wcnn.training.tuning.objective import Objective
from wcnn.training.tuning.samplers import create_sampler
from wcnn.training.tuning.study import get_counted_trials

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5


class _TrialAborted(BaseException):
    """Exits `Study.optimize` with the trial still RUNNING. An `Exception` or Ctrl-C would set it to FAIL."""

    def __init__(self, trial_number: int, reason: BaseException) -> None:
        self.trial_number = trial_number
        self.reason = reason


class Worker:
    """Runs trials of a shared study until it has `max_trial_count`.

    After `deadline`, a value of `time.monotonic`, it starts no trial unless the study has none.
    """

    def __init__(
        self,
        study: optuna.Study,
        storage: Database | Journal,
        objective: Objective,
        max_trial_count: int,
        deadline: float,
    ) -> None:
        self.study = study
        self.storage = storage
        self.objective = objective
        self.max_trial_count = max_trial_count
        self.deadline = deadline
        self._sigterm = ExitOnSignal(grace_seconds=0)  # for a signal outside `Trainer.fit`

    def run_trials(self, waits_for_heartbeats: bool = True) -> None:
        """Run trials until `max_trial_count` have started and none is stale. SIGTERM requeues and exits."""
        with handle_signals({signal.SIGTERM: self._sigterm.record_signal}):
            while True:
                try:
                    if not self._wait_for_trial(waits_for_heartbeats):
                        break
                    self._optimize_study()
                except Exception as error:
                    if not is_disconnect(error):
                        raise
                    log.warning("The database connection was lost. Reconnecting.")
        self._sigterm.exit_if_signaled()

    def count_remaining_trials(self) -> int:
        """Return the number of trials that are still to be started."""
        started_count = sum(trial.state != TrialState.WAITING for trial in get_counted_trials(self.study))
        is_timed_out = started_count and time.monotonic() >= self.deadline
        return 0 if is_timed_out else max(0, self.max_trial_count - started_count)

    def _wait_for_trial(self, waits_for_heartbeats: bool) -> bool:
        """Return whether there is a trial to run, after up to one grace period for a heartbeat to expire."""
        grace_period = self.storage.grace_period if isinstance(self.storage, Database) else None
        deadline = min(self.deadline, time.monotonic() + (grace_period or 0))
        while True:
            self._sigterm.exit_if_signaled()
            is_timed_out = time.monotonic() >= deadline
            self.storage.retry_stale_trials(self.study)
            has_running_trial = bool(self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]))
            if self.count_remaining_trials():
                return True
            if is_timed_out or not (has_running_trial and waits_for_heartbeats):
                return False
            time.sleep(POLL_INTERVAL_SECONDS)

    def _optimize_study(self) -> None:
        with self.storage.register_worker(self.study) if isinstance(self.storage, Journal) else nullcontext():
            try:
                self.study.optimize(self._run_trial, callbacks=[self._handle_trial_end])
            except _TrialAborted as aborted:
                if not isinstance(aborted.reason, UpdateFinishedTrialError):
                    self._requeue_trial(aborted.trial_number)
                    raise aborted.reason from None
                log.warning("Trial %d was failed as stale by another worker", aborted.trial_number)
            except (AssertionError, UnboundLocalError) as error:
                # Optuna raises these while it handles a storage error at the end of a trial.
                original_error = error.__context__ or error
                raise original_error from original_error.__cause__

    def _run_trial(self, trial: optuna.Trial) -> list[float] | float:
        try:
            counted_trials = get_counted_trials(self.study)
            earlier_count = sum(other.number < trial.number for other in counted_trials)
            if earlier_count >= self.max_trial_count and not trial.params:
                return math.nan  # Another worker started the last trial at the same time.
            self.study.sampler = create_sampler(self.objective.data.config, trial.number, counted_trials)
            exit_callback = LambdaCallback(on_train_batch_end=self._sigterm.on_train_batch_end)
            return self.objective(trial, exit_callback)
        except (KeyboardInterrupt, SystemExit, UpdateFinishedTrialError) as reason:
            raise _TrialAborted(trial.number, reason) from None

    def _handle_trial_end(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if trial.state == TrialState.COMPLETE:
            log.info("Trial %d: %s", trial.number, ", ".join(f"{value:.2f}" for value in trial.values))
        elif trial.state == TrialState.PRUNED:
            log.info("Trial %d: pruned", trial.number)
        self._sigterm.exit_if_signaled()
        if not self.count_remaining_trials():
            study.stop()

    def _requeue_trial(self, trial_number: int) -> None:
        """Set a running trial to WAITING, so that any worker runs it again with the same parameters."""
        study_id = self.storage.get_study_id_from_name(self.study.study_name)
        trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, trial_number)
        with suppress(UpdateFinishedTrialError):
            self.storage.set_trial_state_values(trial_id, TrialState.WAITING)
