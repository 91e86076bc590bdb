"""`stageplan tune`: the trials of `parallelize`, for a model and a cluster that flags name."""

from stageplan.api.parallelize import running_cluster
from stageplan.api.trials import fastest_plan
from stageplan.cli import flags
from stageplan.cli.models import example_of, load, options_for
from stageplan.cli.script import Code
from stageplan.cluster.cluster import Cluster
from stageplan.cluster.detect import detected
from stageplan.plan.layout import Layout
from stageplan.plan.plan import Plan
from stageplan.runtime.distributed.job import Job


def tune(
    job: Job, model: str, cluster_name: str | None, layout: Layout, trials: int, given: flags.SearchFlags
) -> tuple[Plan, Code, Code]:
    """The fastest plan, and the code of the model and of the data for its script."""
    cluster = job.from_first_rank(lambda: running_cluster(_cluster(cluster_name, given), job.ranks))
    source = job.together(lambda: load(model, given.batch, given.seq_len))
    options = options_for(source, cluster, given.dtype, given.compile)
    example, batch = example_of(job, source.model, source.inputs, options)
    plan = fastest_plan(job, example, batch, cluster, layout, trials, given.cache, given.time_limit)
    return plan, source.model_code, source.data_code(example.capture.graph)


def _cluster(name: str | None, given: flags.SearchFlags) -> Cluster:
    """It takes the running job's size, unless a flag says otherwise."""
    running, named = detected()[0], flags.cluster(name) if name else Cluster.detect()
    nodes, devices_per_node = given.nodes or running.nodes, given.devices_per_node or running.devices_per_node
    return named.resized(nodes, devices_per_node, given.memory_gib, given.inter_node_gbit)
