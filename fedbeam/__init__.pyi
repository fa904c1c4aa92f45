from .clients.device import run_device as run_device
from .compiler import compile_plan as compile_plan
from .compiler.plan_parts import make_measurement as make_measurement
from .compiler.plan_parts import make_metric as make_metric
from .compiler.plan_parts import make_tensor_spec_from_tensor as make_tensor_spec_from_tensor
from .engine.plans.session import Session as Session
from .errors import FedbeamError as FedbeamError
from .errors import NotReadyError as NotReadyError
from .pipelines.evaluate import evaluate as evaluate
from .pipelines.fork import fork as fork
from .pipelines.replay import replay as replay
from .pipelines.round import begin_round as begin_round
from .pipelines.round import run_round as run_round
from .pipelines.round import submit_round as submit_round
from .pipelines.simulate import simulate as simulate
from .pipelines.watch import watch as watch
from .reporting.export import export as export
from .reporting.export import load_into_keras as load_into_keras
from .reporting.export import load_savepoint as load_savepoint
from .reporting.export import load_weights as load_weights
from .reporting.report import report as report
from .reporting.status import status as status
from .serving.serve import serve as serve
from .steps.check import check as check
from .steps.expire import expire as expire
from .steps.init import init_run as init_run

__version__: str
