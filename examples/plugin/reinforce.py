"""A trainer plugin. After `pip install .` here: mapl-flow train reinforce TEAM --tasks FILE --kl 0.05"""

from functools import partial
from statistics import fmean

from torch import Tensor

from mapl_flow import Artifact, Run, Task, Training
from mapl_trainers import Batch, Learner, LoopSettings, Step, run_loop, tasks_to_run


class Reinforce(LoopSettings):
    """REINFORCE, with the batch's mean reward as the baseline."""

    learns_from = "tasks"

    kl: float = 0.01
    """The reward that an answer loses for each nat that it is likelier than at the start."""

    def fit(self, training: Training) -> dict[str, Artifact]:
        return run_loop(training, self, tasks_to_run(training), self.make_step)

    def make_step(self, batch: Batch[Task]) -> Step:
        sampled = batch.sample()
        runs = [run for run in sampled if run.reward is not None]
        if len({run.reward for run in runs}) < 2:
            return Step([], [], sampled)
        return Step([partial(self.update, batch, runs)], runs, sampled)

    def update(self, batch: Batch[Task], runs: list[Run]) -> dict[str, float]:
        baseline = fmean(run.reward for run in runs)
        return {"loss": sum(self.backward(learner, runs, baseline) for learner in batch.learners.values())}

    def backward(self, learner: Learner, runs: list[Run], baseline: float) -> float:
        answers = [(example, run.reward) for run in runs for example in learner.examples(run)]
        examples = [example for example, _ in answers]
        reference = learner.reference_logprobs(examples)

        def loss(i: int, logprobs: Tensor) -> Tensor:
            drift = (logprobs.detach() - reference[i]).sum()
            advantage = answers[i][1] - self.kl * drift - baseline
            return -advantage * logprobs.sum() / len(runs)

        return learner.backward(examples, loss)
