"""From a captured model and its plan to this rank's share of it."""

from stageplan.api.example import Example
from stageplan.api.parallel_model import ParallelModel
from stageplan.capture.task import start_training
from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.job import Job
from stageplan.runtime.distributed.mesh import Mesh
from stageplan.runtime.runtime import Runtime
from stageplan.runtime.state.buffers import Buffers
from stageplan.runtime.state.parameters import Parameters
from stageplan.runtime.state.released import as_meta_model, release_parameters
from stageplan.runtime.state.state_dict import ModelState
from stageplan.weights.sources import Sources


def distribute(job: Job, example: Example, plan: Plan, sources: Sources, seed: int) -> ParallelModel:
    """Every rank calls this. The result owns the job, and the model no longer holds its weights."""
    task = example.tracker.task
    model = task.model
    with job.closing_if_refused():
        programs = example.first_programs(job, plan)
        mesh, buffers = Mesh(job, plan), Buffers(model, job.device)
        with as_meta_model(model):
            parameters = Parameters(task, programs.first, mesh)
            buffer_values = sources.fill(job, parameters, seed)
            state = ModelState(model, mesh, parameters, buffers)
    buffers.fill(buffer_values)
    release_parameters(model)
    if example.mode == "train":
        start_training(model)
    programs.keep_first_for_present_state()
    return ParallelModel(Runtime(programs, mesh, parameters, buffers, seed), state)
