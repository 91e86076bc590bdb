"""`stageplan tune`: the trials of `parallelize`, for a model and a cluster that flags name."""

from types import SimpleNamespace

from stageplan.api.example import Example
from stageplan.api.parallelize import running_cluster
from stageplan.api.trials import fastest_plan
from stageplan.capture.batch import Batch
from stageplan.capture.task import Task
from stageplan.cli import flags
from stageplan.cli.models import load, options_for
from stageplan.cli.script import Code
from stageplan.cluster.cluster import Cluster
from stageplan.cluster.detect import detected
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.job import Job


def tune(job: Job, given: SimpleNamespace, layout: Layout) -> tuple[Plan, Code, Code]:
    """The fastest plan, and the code of the model and of the data for its script."""
    cluster = job.from_first_rank(lambda: running_cluster(_cluster(given), job.ranks))
    source = job.together(lambda: load(given.model, given.batch, given.seq_len))
    options = options_for(source, cluster, given.dtype, given.compile)
    task = Task(
        source.model, options.get("loss_fn"), options["mp_policy"], options.get("rules", ()), master_weights=True
    )
    arguments = source.inputs, options.get("target"), options.get("batch_dims")
    example = job.together(lambda: Example.of(task, *arguments, job.device, options.get("compile")))
    batch = Batch.of(*arguments)
    plan = fastest_plan(job, example, batch, cluster, layout, given.trials, given.cache, given.time_limit)
    return plan, source.model_code, source.data_code(example.capture.graph)


def _cluster(given: SimpleNamespace) -> Cluster:
    """It takes the running job's size, unless a flag says otherwise."""
    running, named = detected()[0], flags.cluster(given.cluster) if given.cluster else Cluster.detect()
    sizes = given.nodes or running.nodes, given.devices_per_node or running.devices_per_node
    return named.resized(*sizes, given.memory_gib, given.inter_node_gbit)
