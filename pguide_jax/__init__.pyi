__version__: str

from .config.loading import default_config as default_config
from .config.loading import load_config as load_config
from .errors import PGuideError as PGuideError
from .flow.solvers import one_step_solver as one_step_solver
from .sampling.image_grid import grid as grid
from .sampling.model import Model as Model
from .sampling.model import load as load
from .sampling.samples import Samples as Samples
from .training.callbacks import ModelCallback as ModelCallback
from .training.loop import Callback as Callback
from .training.objectives.base import Objective as Objective
from .training.objectives.velocity import VelocityObjective as VelocityObjective
from .workflows.classifier import train_classifier as train_classifier
from .workflows.diagnose import diagnose as diagnose
from .workflows.distill import distill as distill
from .workflows.encode import encode as encode
from .workflows.evaluate import evaluate as evaluate
from .workflows.figures import draw_figures as draw_figures
from .workflows.import_checkpoint import import_checkpoint as import_checkpoint
from .workflows.steer import steer as steer
from .workflows.sweep import sweep as sweep
from .workflows.train import train as train
from .workflows.tune import tune as tune
