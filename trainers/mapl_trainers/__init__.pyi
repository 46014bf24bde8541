# The public names. `__init__.py` reads this file to import each on first use.

from .loop.batches import Batch as Batch
from .loop.batches import tasks_to_run as tasks_to_run
from .loop.learner import Learner as Learner
from .loop.loop import run_loop as run_loop
from .loop.optimizer import Optimized as Optimized
from .loop.settings import LoopSettings as LoopSettings
from .loop.steps import Step as Step
from .objectives.labels import offline_pairs as offline_pairs
from .objectives.policy_gradient import Episode as Episode
from .objectives.policy_gradient import PolicySettings as PolicySettings
from .objectives.policy_gradient import logged_groups as logged_groups
from .objectives.policy_gradient import policy_step as policy_step
from .objectives.preferences import preference_step as preference_step
