"""Family `training`: a program that runs to its end, and learns badly or reports a wrong figure."""

from torchsan._compat import needs
from torchsan.checks.training import calls
from torchsan.checks.training.checkpoints import Checkpoints
from torchsan.checks.training.clipping import Clips
from torchsan.checks.training.divergence import Divergence
from torchsan.checks.training.empty_updates import EmptyUpdates
from torchsan.checks.training.eval_mode import EvalMode
from torchsan.checks.training.evaluation import Evaluations
from torchsan.checks.training.forwards import Forwards
from torchsan.checks.training.gradients import NotZeroed
from torchsan.checks.training.graphs import Graphs
from torchsan.checks.training.health import Health
from torchsan.checks.training.idle_optimizers import IdleOptimizers
from torchsan.checks.training.loss_inputs import LossInputs
from torchsan.checks.training.masks import Masks
from torchsan.checks.training.probe import Probe
from torchsan.checks.training.rates import Rates
from torchsan.checks.training.run import Run
from torchsan.checks.training.sentinels import Sentinels
from torchsan.checks.training.weights import Outsiders
from torchsan.checks.training.workers import Workers
from torchsan.core.monitor import Monitor


def install(monitor: Monitor) -> None:
    if monitor.session.is_trial:
        return
    needs.require(needs.TRAINING)
    monitor.share(calls.patch)
    run = Run(monitor)
    forwards, graphs = Forwards(run), Graphs(run)
    for check in (NotZeroed, EmptyUpdates, Clips, IdleOptimizers, Rates, Divergence):
        check(run)
    for check_of_data in (Masks, Checkpoints, Workers):
        check_of_data(run)
    for check_of_graphs in (LossInputs, Outsiders, Sentinels):
        check_of_graphs(run, graphs)
    EvalMode(run, forwards, Evaluations(run, forwards))
    if monitor.settings.probe:
        Probe(run, forwards)
    if monitor.settings.report:
        Health(run)
